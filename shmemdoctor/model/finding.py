"""Describes what a log says happened."""

from dataclasses import dataclass, field
from typing import Literal

from shmemdoctor.model.footprint import Setting
from shmemdoctor.model.run import CaseNote

_Limit = Literal["shared_memory", "tensor_memory", "threads", "registers", "launch_resources", "address_space"]
_Refusal = Literal["cooperative_grid", "cluster", "global_scratch"]
Kind = Literal[_Limit, _Refusal, "compiler_crash", "unclear", "unrelated"]


@dataclass(frozen=True)
class Finding:
    """A field that is None was not in the log."""

    kind: Kind
    required: int | None
    available: int | None
    kernel: str | None
    fatal: bool
    """This is false for a candidate that an autotuner skipped."""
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


@dataclass(frozen=True)
class Explanation:
    findings: tuple[Finding, ...]
    cases: tuple[CaseNote, ...] = ()
    omitted: int = 0
    """This many errors were left out, after hundreds of different ones."""
