"""One kernel launch on one device, and what would make it work."""

from dataclasses import dataclass, field
from typing import Literal

from shmemdoctor.model.footprint import Depth, Problem, Resource, Setting

LaunchVerdict = Literal["fits", "fails", "broken", "incomplete"]
Evidence = Literal["compiled", "interpreted", "executed"]


@dataclass(frozen=True)
class Config:
    """A setting that the kernel's author wrote, as measured."""

    setting: Setting
    shared: int | None = None
    fits: bool | None = None
    """None where it was not measured."""
    measured: Depth | None = None
    tensor_memory: int | None = None
    threads: int | None = None
    resource: Resource | None = None
    """The first limit that it passes."""
    problem: Problem | None = None


@dataclass(frozen=True)
class Fix:
    """A setting that was compiled to a binary and fits."""

    setting: Setting
    shared: int
    evidence: Evidence
    changed_from: Setting = field(default_factory=dict)
    """What the author wrote for each knob that is changed."""
    listed: bool = False
    """Whether the author listed this tile with these warps, so that only the stages differ."""
    registers: int | None = None
    spills: int | None = None
    spills_heavily: bool = False
    blocks_per_sm: int | None = None


@dataclass(frozen=True)
class Refusal:
    """A setting that fits but is not recommended."""

    setting: Setting
    changed_from: Setting
    shared: int | None
    reason: str


@dataclass(frozen=True)
class Launch:
    kernel: str
    site: str
    verdict: LaunchVerdict
    resource: Resource | None = None
    required: int | None = None
    """What Triton's error prints; on a launch that fits, the largest need among the configs that fit."""
    available: int | None = None
    configs: tuple[Config, ...] = ()
    buffers: tuple[str, ...] = ()
    closest: Fix | None = None
    smallest: Fix | None = None
    least: int | None = None
    """On a launch that fails, the least shared memory that any safe setting was seen to need."""
    search: Literal["complete", "cut_short", "skipped"] = "skipped"
    rejected: tuple[Refusal, ...] = ()
    unproven: tuple[Refusal, ...] = ()
    problem: Problem | None = None
    """Why the launch is broken or incomplete."""
    definition: str | None = None
    """Where the kernel is written."""
    autotuned: bool = False
    constants: Setting = field(default_factory=dict)
    """The constexprs that all configs share."""
