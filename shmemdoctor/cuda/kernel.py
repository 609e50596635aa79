"""Describes a CUDA C++ kernel and how it is launched."""

from dataclasses import dataclass, field, replace

from shmemdoctor.cuda import driver
from shmemdoctor.model import Setting

DEFAULT_HEAP = 8 << 20


@dataclass(frozen=True)
class Kernel:
    """`name` is `extern "C"` and takes `(float* out, int items)`. There is a thread, and an output, for each item."""

    source: str
    name: str
    items: int
    threads: int
    """A block has this many threads. The source can use the number as the macro THREADS."""
    dynamic_shared: int = 0
    opt_in: bool = False
    """Says whether the host asks for more than 48 KiB of shared memory."""
    heap_limit: int = DEFAULT_HEAP
    switches: dict[str, int] = field(default_factory=dict)
    """These are macros that are 0 or 1. Turning one on is tried as a fix."""

    @property
    def macros(self) -> tuple[tuple[str, int], ...]:
        return (*self.switches.items(), *([("THREADS", self.threads)] if "THREADS" in self.source else []))

    @property
    def setting(self) -> Setting:
        shared: Setting = {"dynamic_shared": self.dynamic_shared, "opt_in": self.opt_in} if self.dynamic_shared else {}
        heap = {"heap_limit": self.heap_limit} if "malloc" in self.source else {}
        return {"threads": self.threads, **shared, **heap, **self.switches}

    def switched_on(self, name: str) -> "Kernel":
        return replace(self, switches={**self.switches, name: 1})

    def launch(self) -> list[float]:
        """Launches the kernel on the first visible GPU, and returns its outputs."""
        heap_limit = None if self.heap_limit == DEFAULT_HEAP else self.heap_limit
        function = driver.load(self.source, self.name, self.macros, heap_limit)
        return driver.launch(function, self.items, self.threads, self.dynamic_shared, opt_in=self.opt_in)
