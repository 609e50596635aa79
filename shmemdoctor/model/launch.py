"""Describes one kernel launch on one device. Every grouping of launches is a view of its one `Identity`."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Literal, TypeVar

from shmemdoctor.model.fix import Choice, Fix, Recipe, Refusal, Veto
from shmemdoctor.model.footprint import Buffer, Depth, Heal, Problem, Resource, Setting
from shmemdoctor.model.patch import Survey

T = TypeVar("T")
COMPILED = "torch.compile"  # the `file` of an edit that holds options for Inductor, and the name of all its kernels
OptionCall = tuple[Literal["kernel_options", "options"], str]
LaunchVerdict = Literal["fits", "fails", "broken", "incomplete"]


@dataclass(frozen=True)
class Identity:
    """Holds what tells a launch from others before it is measured. `Launch` describes the fields.

    A view that has a setting is a `repr`, in which 1, 1.0 and True differ, as they do for the compiler.
    """

    kernel: str
    module: str
    definition: str | None
    site: str
    dtypes: tuple[str, ...]
    signature: str
    constants: Setting
    settings: tuple[Setting, ...]

    @property
    def source(self) -> tuple[str, str | None]:
        """Is shared by the launches of one kernel as written. A patch serves all of them or none."""
        return self.kernel, self.definition

    @property
    def line(self) -> tuple[str, str]:
        """Is shared by the launches that one line makes of one kernel. A report tells of them together."""
        return self.kernel, self.site

    @property
    def family(self) -> str:
        """Is shared by launches that differ only in their sizes. The source holds one setting for them all."""
        return repr((*self.line, self.dtypes, self.constants, self.settings))

    @property
    def outline(self) -> str:
        """Is shared by launches that compile alike. It finds a launch again when the program is started again."""
        return repr((*self.line, self.signature, self.constants, self.settings))

    @property
    def lineage(self) -> tuple[str, str, str]:
        """Outlasts a move of the project, and edits of its lines and tiles. Baselines store it, so it never changes."""
        return self.kernel, self.module, " ".join(self.dtypes)

    @property
    def specialization(self) -> tuple[str, Setting, str]:
        """Outlasts edits of lines and configs. Code hosts store SARIF's digest of it, so it never changes."""
        return self.kernel, self.constants, self.signature


def grouped(items: Iterable[T], key: Callable[[T], Hashable]) -> list[list[T]]:
    """Returns the items that share a key, in the order in which each key is first seen."""
    groups: dict[Hashable, list[T]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return list(groups.values())


def with_repeats(items: Iterable[T], key: Callable[[T], Hashable]) -> Iterator[tuple[T, int]]:
    """Yields each item with the number of earlier ones that share its key."""
    seen: Counter[Hashable] = Counter()
    for item in items:
        own = key(item)
        yield item, seen[own]
        seen[own] += 1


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
    """Describes a launch. Its language fills in the outline, `judge` the verdict, and the remedies the rest."""

    kernel: str
    site: str
    verdict: LaunchVerdict

    # The outline, which is known before anything is measured.
    language: str = "triton"
    """The language is triton, tilelang, helion, cute or cuda."""
    version: str | None = None
    """The version of its language, unless that is Triton."""
    definition: str | None = None
    """The line where the kernel is written."""
    module: str = ""
    """Where the kernel is written, in a way that does not depend on where the project lies."""
    generated: Generated | None = None
    dtypes: tuple[str, ...] = ()
    """The dtypes of its pointer arguments, each once."""
    signature: str = ""
    """A digest of its arguments' types and alignments."""
    constants: Setting = field(default_factory=dict)
    """The constexprs that all configs share."""
    autotuned: bool = False
    configs: tuple[Config, ...] = ()
    """The settings that the author wrote. There is one if there is no autotuner."""

    # Who makes the launch.
    caller: str | None = None
    """The nearest line in the working folder that leads to the launch, where `site` is elsewhere."""
    tests: tuple[str, ...] = ()
    ranks: tuple[int, ...] = ()
    """The ranks of a distributed program that make the launch."""

    # The verdict's figures and reasons.
    resource: Resource | None = None
    required: int | None = None
    """The need that Triton's error prints; on a launch that fits, the largest need among the configs that fit."""
    available: int | None = None
    """The limit. It and `required` are bytes, or columns of tensor memory, threads, registers or blocks."""
    unchecked: tuple[Resource, ...] = ()
    """The limits for which its language gave no figure, so that the verdict does not cover them."""
    problem: Problem | None = None
    """Why the launch is broken or incomplete."""
    error: str | None = None
    """The line that a real launch would end in, unless that is Triton's."""
    usage: Usage | None = None
    """Only CUDA C++ has a usage."""
    buffers: tuple[Buffer, ...] = ()
    """The memory map of the config behind `required`."""
    excerpts: tuple[Excerpt, ...] = ()
    """For a failure, the source around its buffers and its site."""
    causes: tuple[Cause, ...] = ()
    observed: Observation | None = None
    ruling: Ruling | None = None

    # The remedies.
    heal: Heal | None = None
    """The binary that `run` would load. On a launch that fits, a fixes file has asked for it."""
    unhealed: str | None = None
    """Why there is no `heal`."""
    remedy: str | None = None
    """What to do where the driver refuses the launch itself, or the GPU lacks a dtype."""
    search: Literal["complete", "cut_short", "skipped"] = "skipped"
    recommended: Choice | None = None
    """Which of the next three edits to make. Where none is named, it is `closest`."""
    closest: Fix | None = None
    """The edit that differs least from what the author wrote."""
    smallest: Fix | None = None
    """The edit that needs the least shared memory."""
    fastest: Fix | None = None
    """The edit that is fastest, by an estimate or by its time."""
    unmodelled: str | None = None
    """Why there is no `fastest`."""
    untimed: str | None = None
    """Why the speeds are estimates, although the launch was made on a GPU."""
    unproven_fix: Fix | None = None
    """The closest edit that fits where no safe one does, and that nothing has ruled out. Its `reason` has the gap."""
    author_fix: Fix | None = None
    """An edit that fits where no safe one does. It changes what a tile means, so only the author can make it."""
    least: int | None = None
    """On a launch that fails, the least shared memory that any safe setting was seen to need."""
    rejected: tuple[Refusal, ...] = ()
    """The settings that would change the result."""
    unproven: tuple[Refusal, ...] = ()
    """The settings of which it could not be judged whether they keep the result."""

    # What one step of a check leaves for a later one. No format but the JSON shows these.
    grid: tuple[int, ...] = field(default=(), repr=False, compare=False)
    """The grid of its first config, the first time that the launch is made."""
    shortlist: tuple[Fix, ...] = ()
    """The settings that may be the fastest, where a GPU can time them."""
    vetoes: tuple[Veto, ...] = ()
    survey: Survey | None = None
    """What a patch needs to know. It is made only if one is asked for."""

    @property
    def identity(self) -> Identity:
        return Identity(
            self.kernel,
            self.module,
            self.definition,
            self.site,
            self.dtypes,
            self.signature,
            self.constants,
            tuple(config.setting for config in self.configs),
        )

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
    def healed_as(self) -> str:
        """Returns the name by which a fixes file, or `--always`, asks for its heal."""
        return COMPILED if self.generated else self.kernel

    @property
    def option_calls(self) -> list[OptionCall]:
        """Returns the calls whose options change its kernel. A hand-written one is changed at its own launch."""
        if self.generated is None or self.generated.kind == "hand_written":
            return []
        if self.generated.kind == "flex_attention":
            return [("kernel_options", line) for line in self.generated.lines]
        return [("options", self.site)]

    @property
    def is_failure(self) -> bool:
        """Tells whether it counts against a check."""
        if self.ruling:
            return self.ruling.outcome in ("new", "grown", "tight")
        return self.verdict in ("fails", "broken")

    @property
    def is_excused(self) -> bool:
        """Tells whether the project ignores it, or knows of it."""
        return self.ruling is not None and not self.is_failure

    @property
    def is_refused(self) -> bool:
        """Tells whether the kernel loads, and the driver refuses to launch it."""
        return self.verdict == "fails" and self.remedy is not None and self.closest is None

    @property
    def is_refused_when_healed(self) -> bool:
        """Tells whether its `remedy` is needed even under `run`."""
        return self.remedy is not None and self.heal is None

    @property
    def stops_a_plain_start(self) -> bool:
        """Tells whether it fails without `run`. A baseline or a fixes file does not change that."""
        is_ignored = self.ruling is not None and self.ruling.outcome == "ignored"
        return (self.verdict in ("fails", "broken") or self.heal is not None) and not is_ignored

    @property
    def least_shared(self) -> int | None:
        """Returns the need that decides whether it can launch: the least of the configs that fit, or else of all."""
        deciding = [config for config in self.configs if config.fits] or self.configs
        return min((config.shared for config in deciding if config.shared is not None), default=None)

    @property
    def is_unmeasured(self) -> bool:
        return self.verdict == "incomplete" and self.ruling is None
