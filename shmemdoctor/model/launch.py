"""Describes one kernel launch on one device, as it was measured."""

from dataclasses import dataclass, field
from typing import Literal

from shmemdoctor.model.fix import Choice, Fix, Recipe, Refusal, Veto
from shmemdoctor.model.footprint import Buffer, Depth, Heal, Problem, Resource, Setting

LaunchVerdict = Literal["fits", "fails", "broken", "incomplete"]
WITHOUT_TRITON = ("tilelang", "cute", "cuda")  # these languages have compilers of their own


@dataclass(frozen=True)
class Config:
    """Describes a setting that the kernel's author wrote, as measured."""

    setting: Setting
    shared: int | None = None
    fits: bool | None = None
    """This is None where the config was not measured."""
    measured: Depth | None = None
    """The compiler was stopped once it had allocated memory, or it ran on to a binary."""
    tensor_memory: int | None = None
    threads: int | None = None
    resource: Resource | None = None
    """This is the first limit that it passes."""
    problem: Problem | None = None


@dataclass(frozen=True)
class Cause:
    code: str
    message: str


@dataclass(frozen=True)
class Generated:
    """Describes where a kernel of `torch.compile` comes from."""

    kind: Literal["flex_attention", "fused", "hand_written"]
    operators: tuple[str, ...] = ()
    lines: tuple[str, ...] = ()
    """The operators are written at these."""
    backward: bool = False
    options: Setting = field(default_factory=dict)
    """The call of `flex_attention`, or for another kernel of `torch.compile`, passes these already."""
    suggestions: tuple[Recipe, ...] = ()
    """These options may help, and have not been tried. A report has none."""


@dataclass(frozen=True)
class Observation:
    """Describes what happened when one config was loaded on a GPU."""

    loaded: bool | None
    """This is None if the config did not get as far as loading."""
    required: int | None = None
    available: int | None = None
    error: str | None = None
    predicted: int | None = None
    agrees: bool | None = None
    """Says whether the outcome and both figures are as predicted."""


@dataclass(frozen=True)
class Usage:
    """Describes a CUDA C++ kernel or a prebuilt binary. A field that is None was not measured."""

    static_shared: int
    registers: int | None
    stack: int | None
    spills: int | None
    max_threads: int | None
    """This is the largest block that can launch."""
    dynamic_room: int
    """This is what is left for dynamic shared memory, with opt-in."""


@dataclass(frozen=True)
class Excerpt:
    """Holds some lines of a source file, so that a saved report can show them without the file."""

    file: str
    line: int
    """This is the number of its first line."""
    text: str


@dataclass(frozen=True)
class Ruling:
    """Describes what a project's settings and baseline make of a launch. It leaves the verdict as it is."""

    outcome: Literal["ignored", "known", "new", "grown", "tight"]
    message: str
    before: int | None = None
    """This is the need of its least config, in the baseline."""
    after: int | None = None


@dataclass(frozen=True)
class Launch:
    kernel: str
    site: str
    verdict: LaunchVerdict
    resource: Resource | None = None
    required: int | None = None
    """This is what Triton's error prints; on a launch that fits, the largest need among the configs that fit."""
    available: int | None = None
    """It and `required` are bytes, or columns of tensor memory, threads, registers or blocks."""
    configs: tuple[Config, ...] = ()
    """The author wrote these. There is one if there is no autotuner."""
    buffers: tuple[Buffer, ...] = ()
    """These belong to the config behind `required`."""
    causes: tuple[Cause, ...] = ()
    closest: Fix | None = None
    """It differs least from what the author wrote."""
    smallest: Fix | None = None
    """It needs the least shared memory."""
    least: int | None = None
    """On a launch that fails, this is the least shared memory that any safe setting was seen to need."""
    search: Literal["complete", "cut_short", "skipped"] = "skipped"
    rejected: tuple[Refusal, ...] = ()
    """These would change the result."""
    unproven: tuple[Refusal, ...] = ()
    """Whether these keep the result could not be judged."""
    problem: Problem | None = None
    """This is why the launch is broken or incomplete."""
    observed: Observation | None = None
    definition: str | None = None
    """This is where the kernel is written."""
    autotuned: bool = False
    constants: Setting = field(default_factory=dict)
    """These are the constexprs that all configs share."""
    usage: Usage | None = None
    """Only CUDA C++ has this."""
    module: str = ""
    """This is where the kernel is written, in a way that does not depend on where the project lies."""
    dtypes: tuple[str, ...] = ()
    """These are the dtypes of its pointer arguments, each once."""
    signature: str = ""
    """This is a digest of its arguments' types and alignments."""
    caller: str | None = None
    """This is the nearest line in the working folder that leads to the launch, where `site` is elsewhere."""
    tests: tuple[str, ...] = ()
    """These tests make it."""
    excerpts: tuple[Excerpt, ...] = ()
    """For a failure, these hold the source around its buffers and its site."""
    ruling: Ruling | None = None
    vetoes: tuple[Veto, ...] = ()
    author_fix: Fix | None = None
    """Where no safe setting fits, this one does. It changes what a tile means, so only the author can make it."""
    remedy: str | None = None
    """Where the driver refuses the launch itself, this says what to do."""
    ranks: tuple[int, ...] = ()
    """These ranks of a distributed program make it."""
    generated: Generated | None = None
    fastest: Fix | None = None
    """It is the fastest, by an estimate or by its time."""
    unmodelled: str | None = None
    """This is why there is no `fastest`."""
    untimed: str | None = None
    """This is why the speeds are estimates, although the launch was made on a GPU."""
    shortlist: tuple[Fix, ...] = ()
    """Where a GPU can time them, these are the settings that may be the fastest."""
    grid: tuple[int, ...] = field(default=(), repr=False, compare=False)
    """This is its first config's grid, the first time that it is made."""
    recommended: Choice | None = None
    """Reports of the first release do not say, and mean `closest`."""
    language: str = "triton"
    """It is triton, tilelang, helion, cute or cuda."""
    version: str | None = None
    """This is the version of its language, unless that is Triton."""
    error: str | None = None
    """This is the line that a real launch would end in, unless that is Triton's."""
    heal: Heal | None = None
    """`run` would load this binary. On a launch that fits, a fixes file has asked for it."""
    unhealed: str | None = None
    """This is why there is no `heal`."""
    unchecked: tuple[Resource, ...] = ()
    """Its language gave no figure for these limits, so the verdict does not cover them."""

    @property
    def fix(self) -> Fix | None:
        """Returns the edit that is recommended."""
        chosen: Fix | None = getattr(self, self.recommended or "closest")
        return chosen or self.closest

    @property
    def fewer_stages(self) -> Fix | None:
        """Returns a setting that fits with no other change. It stands in for a heal where there can be none."""
        return next((fix for fix in (self.closest, self.smallest) if fix and fix.has_only_fewer_stages), None)

    @property
    def outline(self) -> str:
        """Returns a text that tells it from a run's other launches, by what is known before it is measured."""
        return repr((self.kernel, self.site, self.signature, self.constants, [one.setting for one in self.configs]))

    @property
    def is_failure(self) -> bool:
        """Tells whether it counts against a check."""
        if self.ruling:
            return self.ruling.outcome in ("new", "grown", "tight")
        return self.verdict in ("fails", "broken")

    @property
    def is_refused(self) -> bool:
        """Tells whether the kernel loads, and the driver refuses to launch it."""
        return self.verdict == "fails" and self.remedy is not None and self.closest is None

    @property
    def least_shared(self) -> int | None:
        """Returns the need that decides whether it can launch: the least of the configs that fit, or else of all."""
        deciding = [config for config in self.configs if config.fits] or self.configs
        return min((config.shared for config in deciding if config.shared is not None), default=None)

    @property
    def is_unmeasured(self) -> bool:
        return self.verdict == "incomplete" and self.ruling is None
