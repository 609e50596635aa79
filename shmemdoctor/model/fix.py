"""Describes a setting that would make a launch work, how it is applied, and those that were ruled out."""

import json
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from shmemdoctor.model.footprint import Execution, Setting

Evidence = Literal["compiled", "interpreted", "executed"]
Choice = Literal["fastest", "closest", "smallest"]
Basis = Literal["schedule", "code", "code_and_test", "doubted", "test", "vouched", "unproven", "unchecked", "option"]


class Grounds(NamedTuple):
    """Says what a fix reports of its safety."""

    basis: Basis
    evidence: Evidence
    holds_at_any_size: bool
    """If not, it holds for one launch's sizes, and only if the user names the tile."""


# A setting with any other kind of `Safety` is never recommended.
GROUNDS = {
    "schedule_only": Grounds("schedule", "compiled", holds_at_any_size=True),
    "pure": Grounds("code", "compiled", holds_at_any_size=True),
    "pure_and_tested": Grounds("code_and_test", "interpreted", holds_at_any_size=True),
    "doubtful": Grounds("doubted", "compiled", holds_at_any_size=True),
    "doubtful_and_tested": Grounds("doubted", "interpreted", holds_at_any_size=True),
    "tested": Grounds("test", "interpreted", holds_at_any_size=False),
    "unknown": Grounds("vouched", "compiled", holds_at_any_size=False),
}


@dataclass(frozen=True)
class Safety:
    """Says whether a setting computes what the author's does: by the kernel's code, by a test, or by both.

    "pure" is shown from the code. "doubtful" is pure unless the data or the host does what the reason names, so a test
    can refute it but never settle it. "tested" has only passed a test.
    "impure" rules out every value of the `knobs`, and "unsuitable" only this setting.
    """

    kind: Literal[
        "schedule_only",
        "pure",
        "pure_and_tested",
        "doubtful",
        "doubtful_and_tested",
        "tested",
        "unknown",
        "impure",
        "unsuitable",
    ]
    reason: str = ""
    knobs: tuple[str, ...] = ()
    """These are the knobs that it is about. Doubtful ones each need a test of their own."""
    fixed_grid: bool = False
    """Says whether the grid counts an impure knob."""
    is_chunk: bool = False
    """Says whether an impure knob still cuts up a range, so that the author could choose another size for it."""
    lead: str = ""
    """A refusal puts these words before the reason."""

    @property
    def objection(self) -> str:
        return f"{self.lead}: {self.reason}" if self.lead else self.reason

    @property
    def is_refuted(self) -> bool:
        return self.kind in ("impure", "unsuitable")

    @property
    def vetoed(self) -> tuple[str, ...]:
        return self.knobs if self.kind == "impure" else ()


@dataclass(frozen=True)
class Edit:
    """Describes what the kernel's author would change."""

    site: str
    text: str


@dataclass(frozen=True)
class Turn:
    """Describes where a knob that a fix changes gets its value."""

    knob: str
    origin: Literal["call", "config", "heuristic"]
    axes: tuple[int, ...] = ()
    """These axes of the grid count its tiles, and do not follow it by themselves."""


@dataclass(frozen=True)
class Wiring:
    """Describes how a fix's knobs reach the kernel, which a patch must know."""

    turns: tuple[Turn, ...]
    grid: tuple[int, ...] = field(default=(), repr=False, compare=False)
    """The launch has this grid with the setting."""
    pre_hook: str | None = None
    """This is the name of the hook of the autotune config that it starts from."""
    absent: tuple[str, ...] = ()
    """These arguments are None."""
    is_in_place: bool = False
    """Says whether the kernel may read what it writes, so that a second run gives another result."""


@dataclass(frozen=True)
class Recipe:
    """Describes how to apply a fix from outside the library, and to which launches."""

    kernel: str
    file: str
    """The file is named without its folder."""
    source: str
    """This is a digest of the kernel and all that it calls."""
    specialization: str
    """This is a digest of the argument types, alignments, constexprs and options of the changed launch."""
    original: str
    """This is the same digest for the launch as its author wrote it."""
    layers: int
    """How many heuristics and autotuners wrap the kernel where it is called."""
    change: Setting
    was: Setting
    when: Setting = field(default_factory=dict)
    """These are the constexprs that the caller gives."""
    config: Setting = field(default_factory=dict)
    """This is the autotune config that is changed."""
    grid_follows: tuple[str, ...] = ()
    """In a recipe that reaches one launch, the grid must be a function of these changed tiles."""
    reach: Literal["launch", "sizes", "kernel"] = "launch"
    """It serves the one specialization, or only these `sizes` of it, or any launch of the kernel that would fail."""
    sizes: str = ""
    """This is a digest of the launch's scalars, shapes and grid."""
    dtypes: tuple[str, ...] = ()
    tested: tuple[str, ...] = ()
    """The code leaves a doubt at these lines. Such a recipe reaches other lengths, but no other constexprs."""
    constexprs: str = ""
    """This is a digest of the changed launch's constexprs, if there is a doubt."""
    crashes: bool = False
    """Says whether the launch as written crashes the compiler, instead of overflowing."""
    language: str = "triton"
    leads: tuple[str, ...] = ()
    followers: tuple[str, ...] = ()
    """The host derives these arguments, or the `grid`, from the `leads`. They are derived anew at each launch."""

    @property
    def turned_alone(self) -> set[str]:
        """Returns the knobs to which a veto applies. It says nothing of one that is turned with its followers."""
        return self.change.keys() - {*self.leads, *self.followers}


@dataclass(frozen=True)
class Paste:
    """Describes a dictionary that the user adds to a call: of `flex_attention`, or of `torch.compile`."""

    keyword: Literal["kernel_options", "options"]
    site: str
    values: Setting

    def __str__(self) -> str:
        items = (f'"{name}": {json.dumps(one) if isinstance(one, str) else one}' for name, one in self.values.items())
        return f"{self.keyword}={{{', '.join(items)}}}"


@dataclass(frozen=True)
class Veto:
    """This knob changes a kernel's results at some launch, so it is turned at none."""

    kernel: str
    source: str
    knob: str
    reason: str


@dataclass(frozen=True)
class Speed:
    """Describes how fast a setting is, and how that is known."""

    method: Literal["estimated", "timed"]
    card: str
    """An estimate is for this GPU, and a time was taken on it."""
    gain: float
    """It is this many times as fast as `closest`."""
    milliseconds: float | None = None
    is_small_launch: bool = False
    """Says whether the launch leaves most of the GPU idle with `closest`."""

    @property
    def factor(self) -> str:
        return f"{self.gain:.{2 if self.gain < 1.2 else 1}f}"

    def __str__(self) -> str:
        gain = f"{self.factor} times as fast as the least change, " if self.gain != 1 else ""
        if self.milliseconds is not None:
            return f"{self.milliseconds:.3g} ms, {gain}timed on {self.card}"
        return f"{gain or 'none is clearly faster, as '}estimated for {self.card}"


@dataclass(frozen=True)
class Fix:
    """Describes a setting that fits. It was compiled to a binary, except in TileLang."""

    setting: Setting
    shared: int
    evidence: Evidence
    changed_from: Setting = field(default_factory=dict)
    """This is what the author wrote for each knob that is changed."""
    listed: bool = False
    """Says whether the author listed this tile with these warps, so that only the stages differ."""
    registers: int | None = None
    """Each thread has this many."""
    spills: int | None = None
    """Each thread has this many bytes of stack. More than 1,024 count as heavy."""
    spills_heavily: bool = False
    blocks_per_sm: int | None = None
    """One multiprocessor holds this many blocks at once. It is not known for AMD."""
    edits: tuple[Edit, ...] = ()
    recipe: Recipe | None = None
    """Without one, the fix cannot be applied from outside the library."""
    execution: Execution | None = None
    basis: Basis | None = None
    """This is the evidence that the kernel still computes the same. Reports of the first release do not say."""
    reason: str = ""
    pastes: tuple[Paste, ...] = ()
    """For a kernel of `torch.compile`, the script was compiled again with these, and then fitted."""
    speed: Speed | None = None
    wiring: Wiring | None = None
    has_only_fewer_stages: bool = False

    @property
    def is_led(self) -> bool:
        """Tells whether the host must derive other arguments, or the grid, from its tiles."""
        return self.recipe is not None and bool(self.recipe.leads)

    @property
    def holds_at_any_size(self) -> bool:
        """Tells whether its recipe may reach the whole kernel."""
        return any(grounds.holds_at_any_size for grounds in GROUNDS.values() if grounds.basis == self.basis)


@dataclass(frozen=True)
class Refusal:
    """Describes a setting that fits but is not recommended."""

    setting: Setting
    changed_from: Setting
    shared: int | None
    reason: str
    fixed_grid: bool = False
    """Says whether the grid counts this tile, so that the author would have to change both."""
