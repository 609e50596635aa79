"""Describes what the compiler says about one setting of one kernel, or about the heal that replaces its binary."""

from dataclasses import dataclass
from typing import Literal

Scalar = int | float | bool | str | None
Setting = dict[str, Scalar]
LAUNCH_OPTIONS = ("num_warps", "num_stages", "num_ctas", "maxnreg")  # a setting holds these beside its constexprs
Depth = Literal["allocation", "binary"]
SharedMode = Literal["default", "opt_in", "oversized"]
_AtLoad = Literal["shared_memory", "tensor_memory", "threads", "registers", "device_heap", "address_space"]
Resource = Literal[_AtLoad, "grid", "cooperative_grid", "cluster", "global_scratch"]
"""Each resource has a row in `LIMITS`, in analysis/verdicts.py."""
HEALABLE: tuple[Resource, ...] = ("shared_memory", "tensor_memory")


@dataclass(frozen=True)
class Execution:
    """Describes a case as it ran on a GPU with a heal, or with one working setting."""

    correct: bool
    max_error: float | None
    """This is the largest absolute difference from the torch reference."""
    milliseconds: float | None
    """This launch alone took so long on the local card."""


@dataclass(frozen=True)
class Heal:
    """Describes the binary that takes the place of one that does not fit. The launch stays as it is."""

    shared: int
    stages: int
    """No loop is pipelined deeper than this."""
    stages_before: int
    swapped: int = 0
    """Each block keeps this many bytes in global memory instead of shared memory."""
    space: int = 0
    """All blocks together take this much global memory for that."""
    has_older_instructions: bool = False
    """Says whether it multiplies matrices as an older GPU does, so that the last bits may differ."""
    config: int = 0
    """This is the index of the launch's config that is healed."""
    is_caught: bool = False
    """Says whether the program catches the error, so that `run` may have to be told to heal it."""
    execution: Execution | None = None
    registers: int | None = None
    """Each thread is held to this many, where the author's `maxnreg` allows more than the block can have."""
    folded_axis: int = 0
    """This axis of the grid is too long, and changes places with axis 0. Each block sees the ids that it would have."""

    @property
    def saves_memory(self) -> bool:
        """Tells whether the kernel as written does not fit, apart from its registers and its grid."""
        is_rebuilt = self.stages != self.stages_before or self.swapped or self.has_older_instructions
        return bool(is_rebuilt or not (self.registers or self.folded_axis))

    @property
    def changes(self) -> list[str]:
        """Returns what is different about the binary, each in a few words."""
        changes = []
        if self.stages != self.stages_before:
            changes.append(f"stages {self.stages_before} -> {self.stages}")
        if self.swapped:
            changes.append(f"{self.swapped} B swapped")
        if self.has_older_instructions:
            changes.append("older matrix instructions")
        if self.registers:
            changes.append(f"at most {self.registers} registers a thread")
        if self.folded_axis:
            changes.append(f"axis {self.folded_axis} of its grid folded")
        return changes or ["buffers packed closer"]


@dataclass(frozen=True)
class Problem:
    """Describes why the compiler gave no answer."""

    kind: Literal["rejected", "error", "crash", "timeout", "memory", "fault"]
    """`rejected` is an error that the autotuner swallows; `fault` is the machine's or this tool's."""
    message: str
    stage: str | None = None
    """This is the compiler's stage, if it is known."""

    @property
    def headline(self) -> str:
        return self.message.partition("\n")[0]

    @property
    def is_final(self) -> bool:
        """Tells whether this is the compiler's own answer, which another try would repeat."""
        return self.kind in ("rejected", "error", "crash")


@dataclass(frozen=True)
class Buffer:
    """Describes a stretch of shared memory."""

    offset: int
    size: int
    """This includes all copies."""
    kind: str
    """docs/causes.md lists the kinds."""
    source: str | None = None
    """This is the line that causes it."""
    shape: tuple[int, ...] = ()
    """This is the shape of one copy."""
    dtype: str | None = None
    copies: int = 1
    widened_from: str | None = None
    """This is the type that the kernel's source multiplies, where the compiler stores a wider one."""
    shares_space: bool = False
    """Says whether it overlaps a buffer that is in use at another time."""
    code: str | None = None
    """This is the text of its source line."""
    name: str | None = None
    """This is what the source calls it, in a language that names its buffers."""


@dataclass(frozen=True)
class Footprint:
    """Describes what one setting needs. A figure that is None was not measured."""

    shared: int | None = None
    tensor_memory: int | None = None
    """Tensor memory is counted in columns."""
    threads: int | None = None
    measured: Depth | None = None
    registers: int | None = None
    """Each thread has this many registers. Only a binary shows them."""
    spills: int | None = None
    """Each thread has this many bytes of stack. Only a binary shows them."""
    problem: Problem | None = None
    buffers: tuple[Buffer, ...] = ()
    scratch: int | None = None
    """Each block needs this many bytes of global memory, from an allocator that the script provides."""
    code: str | None = None
    """This is its IR before it is fitted to the GPU, if that was asked for."""
    uses_tensor_cores: bool | None = None
    """Only a binary shows this."""
    is_conclusive: bool = False
    """Says whether the language is measured no further, although this is no binary."""
    heal: Heal | None = None
    """The figures are those of this heal."""
    unhealed: str | None = None
    """This is why a heal that was asked for does not exist."""
    static_shared: int = 0
    """So much of `shared` is declared with a fixed size, which has a limit of its own."""
    is_specific_target: bool = False
    """Says whether it is compiled for a target such as `sm_90a`."""
    shared_mode: SharedMode = "oversized"
    """The launcher asks the driver for this mode."""


@dataclass(frozen=True)
class Dispatch:
    """Describes what one call asks of the driver, beyond loading the kernel."""

    grid: tuple[int, ...] = (1, 1, 1)
    """It is counted in blocks, as is the cluster."""
    cluster: tuple[int, ...] = (1, 1, 1)
    is_cooperative: bool = False
    has_allocator: bool = True
    checks_threads: bool = True
    """Says whether the language checks a block's threads at load, with an error that its autotuner skips."""
    block_depth: int = 1
    """A block has this many threads along its third axis."""
    skipped: tuple[Resource, ...] = ()
    """The autotuner goes on to its other configs when the driver refuses one for these."""
    unknown: tuple[Resource, ...] = ()
    """The language cannot tell all that the call asks of these. A size that is not known counts as 1."""


@dataclass(frozen=True)
class Excess:
    """Describes a limit that a footprint passes."""

    resource: Resource
    required: int
    available: int


def round_up(number: int, unit: int) -> int:
    return -(-number // unit) * unit
