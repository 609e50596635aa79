"""Describes what a log says happened."""

from dataclasses import dataclass, field
from typing import Literal

from shmemdoctor.model.footprint import Setting
from shmemdoctor.model.run import CaseNote

_Limit = Literal["shared_memory", "tensor_memory", "threads", "registers", "launch_resources", "address_space"]
_Refusal = Literal["grid", "cooperative_grid", "cluster", "global_scratch"]
Kind = Literal[_Limit, _Refusal, "compiler_crash", "unclear", "unrelated"]
Origin = Literal["triton", "inductor", "helion", "tilelang", "cute", "jax", "cuda", "hip"]
System = Literal["ray", "notebook", "container", "slurm", "windows"]


@dataclass(frozen=True)
class Step:
    text: str
    commands: tuple[str, ...] = ()
    """These are lines for a shell, or for the cell or file that the text names."""


@dataclass(frozen=True)
class LoggedFailure:
    """Describes one failure, however often the log repeats it. A field that is None was not in the log."""

    kind: Kind
    required: int | None
    available: int | None
    kernel: str | None
    fatal: bool
    """This is false where the log shows that the program went on."""
    architectures: tuple[str, ...]
    """These architectures have exactly this limit."""
    case: str | None
    count: int = 1
    library: str | None = None
    site: str | None = None
    direction: Literal["forward", "backward"] | None = None
    config: Setting = field(default_factory=dict)
    room: tuple[str, ...] = ()
    """These are the architectures whose limit is no less than `required`."""
    message: str = ""
    meaning: str = ""
    advice: str | None = None
    command: str | None = None
    """This examines the failure, and needs no GPU."""
    device: str | None = None
    """This is the GPU or the architecture, in the log's words."""
    origin: Origin | None = None
    """This made the kernel."""
    steps: tuple[Step, ...] = ()
    """The first is the one to take, and `advice` has its text. The others are alternatives."""
    systems: tuple[System, ...] = ()
    """The job ran on these, and the steps are for the first. A plain Linux or WSL has none."""
    dtype: str | None = None
    """The GPU lacks this data type."""


@dataclass(frozen=True)
class Explanation:
    findings: tuple[LoggedFailure, ...]
    cases: tuple[CaseNote, ...] = ()
    omitted: int = 0
    """This many errors were left out, after hundreds of different ones."""
