"""Defines what a script gets in place of a compiled kernel."""

from collections.abc import Callable
from typing import Any, Protocol

from shmemdoctor.languages.triton.compilation import TritonCompilation
from shmemdoctor.model import Depth, Footprint


class KernelHost(Protocol):
    @property
    def is_launching(self) -> bool: ...

    def footprint(self, kernel: "StandIn", depth: Depth) -> Footprint: ...

    def artifacts(self, kernel: "StandIn") -> tuple[dict[str, Any], dict[str, Any]]:
        """Returns the metadata and the code of each stage, from a full compile."""

    def load(self, kernel: "StandIn") -> None: ...

    def launch(self, kernel: "StandIn", grid: tuple[int, ...], arguments: tuple[Any, ...]) -> None: ...


class StandIn:
    """It compiles only if the script asks for something that needs the compiler."""

    function = module = packed_metadata = None

    def __init__(self, compilation: TritonCompilation, host: KernelHost) -> None:
        self.compilation, self.request, self.hash, self._host = compilation, compilation.request, compilation.key, host
        self.name, self.src = self.request.name, self.request.source
        self.metadata = _Metadata(self, host)

    @property
    def asm(self) -> dict[str, Any]:
        return self._host.artifacts(self)[1]

    @property
    def n_regs(self) -> int:
        return self._host.footprint(self, "binary").registers or 0

    @property
    def n_spills(self) -> int:
        return (self._host.footprint(self, "binary").spills or 0) // 4  # Triton counts words

    def _init_handles(self) -> None:
        self._host.load(self)

    def launch_metadata(self, *_: Any) -> None:
        return None

    def run(self, *arguments: Any) -> None:
        # The grid, then the stream, the function, two kinds of metadata and two hooks.
        self._host.launch(self, arguments[:3], arguments[9:])

    # Triton 2.x reads these at every launch.
    cu_function = None
    clusterDims = cluster_dims = (1, 1, 1)
    num_ctas = 1
    c_wrapper = run

    @property
    def num_warps(self) -> int:
        return int(self.request.options["num_warps"])

    @property
    def shared(self) -> int | None:
        return None if self._host.is_launching else self._host.footprint(self, "allocation").shared

    def assemble_tensormap_to_arg(self, arguments: Any) -> Any:
        return arguments

    def __getitem__(self, grid: tuple[int, ...]) -> Callable[..., None]:
        return lambda *arguments, stream=None: self._host.launch(self, grid, arguments)


class _Metadata:
    def __init__(self, kernel: StandIn, host: KernelHost) -> None:
        self._kernel, self._host = kernel, host
        self.name, self.target, self.hash = kernel.name, kernel.request.target, kernel.hash

    def __getitem__(self, name: str) -> Any:  # a dict in Triton 2.x
        return [] if name == "tensormaps_info" else getattr(self, name)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        if name == "shared":
            return self._host.footprint(self._kernel, "allocation").shared
        if name in self._kernel.request.options:
            return self._kernel.request.options[name]
        metadata = self._host.artifacts(self._kernel)[0]
        if name == "_asdict":
            return metadata.copy
        if name not in metadata:
            raise AttributeError(name)
        return metadata[name]
