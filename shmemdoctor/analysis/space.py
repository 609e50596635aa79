"""Describes the settings that a launch may be given, and how far each is from the author's."""

import itertools
import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from shmemdoctor.model import Setting

Kind = Literal["stages", "warps", "tile"]


@dataclass(frozen=True)
class Knob:
    name: str
    kind: Kind
    values: tuple[int, ...]
    """The values are in ascending order."""
    declared: bool = True
    """Says whether the user vouches for it, so that it may be turned with no evidence."""
    may_grow: bool = False
    relieves_spills: bool = False
    """Says whether a setting that spills heavily is tried with more of this, before any smaller one."""
    finer: tuple[int, ...] = ()
    """These lie below `values`. They are slow, and the compiler may refuse them, so they are a last resort."""

    def choices(self, written: object) -> list[int]:
        if type(written) is not int:
            return []
        return [value for value in self.values if value < written or (self.may_grow and value > written)]

    def steps(self, written: int, value: int) -> int:
        if self.kind == "stages" or min(written, value) < 1:
            return abs(written - value)
        return max(1, round(abs(math.log2(written / value))))


@dataclass(frozen=True)
class Candidate:
    base: int
    """This is the index of the author's config that it starts from, and whose pre_hook it inherits."""
    changes: tuple[tuple[str, int], ...] = ()

    def changed(self, **changes: int) -> "Candidate":
        return Candidate(self.base, tuple(sorted({**dict(self.changes), **changes}.items())))


class Rank(NamedTuple):
    """Says how far a candidate lies from its base config. The lesser rank is the closer one."""

    more_than_stages_differ: bool
    knobs: int
    steps: int


class Space:
    def __init__(self, bases: Sequence[Setting], knobs: Sequence[Knob], usable: Iterable[int] | None = None) -> None:
        self.bases = bases
        self.knobs = {knob.name: knob for knob in knobs}
        self.warps = next((knob for knob in knobs if knob.kind == "warps"), None)
        self.usable = list(range(len(bases)) if usable is None else usable)

    def setting(self, candidate: Candidate) -> Setting:
        return {**self.bases[candidate.base], **dict(candidate.changes)}

    def identity(self, candidate: Candidate) -> frozenset[tuple[str, object]]:
        return frozenset(self.setting(candidate).items())

    def written(self, candidate: Candidate) -> Setting:
        return {name: self.bases[candidate.base][name] for name, _ in candidate.changes}

    def tiles_changed(self, candidate: Candidate) -> list[tuple[str, int]]:
        return [(name, value) for name, value in candidate.changes if self.knobs[name].kind == "tile"]

    def only_lowers_stages(self, candidate: Candidate) -> bool:
        written = self.written(candidate)
        lowered = [self.knobs[name].kind == "stages" and to < int(written[name] or 0) for name, to in candidate.changes]
        return bool(lowered) and all(lowered)

    def choices(self, base: int, name: str) -> list[int]:
        return self.knobs[name].choices(self.bases[base].get(name))

    def step_down(self, base: int, name: str) -> Candidate | None:
        """Turns a knob one value lower. The warps have no better direction, so they go higher if need be."""
        choices = self.choices(base, name)
        lower = [value for value in choices if value < int(self.bases[base][name] or 0)]
        values = lower[-1:] or (choices[:1] if self.knobs[name].kind == "warps" else [])
        return Candidate(base, ((name, values[0]),)) if values else None

    def first_step(self, name: str) -> Candidate | None:
        """Turns a knob down in the first usable config that lets it."""
        return next(filter(None, (self.step_down(base, name) for base in self.usable)), None)

    def relieved(self, candidate: Candidate) -> Candidate | None:
        if not (self.warps and self.warps.relieves_spills):
            return None
        setting = self.setting(candidate)
        more = (value for value in self.warps.values if value > int(setting[self.warps.name] or 0))
        return next((self.nearest({**setting, self.warps.name: value}) for value in more), None)

    def rank(self, candidate: Candidate) -> Rank:
        base = self.bases[candidate.base]
        knobs = [(self.knobs[name], value) for name, value in candidate.changes]
        steps = sum(knob.steps(int(base[knob.name] or 0), value) for knob, value in knobs)
        return Rank(any(knob.kind != "stages" for knob, _ in knobs), len(knobs), steps)

    def nearest(self, setting: Setting) -> Candidate | None:
        """Returns `setting` as a change to the listed config that is closest to it."""
        options = []
        for index in self.usable:
            base = self.bases[index]
            changes = {name: value for name, value in setting.items() if base.get(name) != value}
            if base.keys() == setting.keys() and all(
                name in self.knobs and value in self.choices(index, name) for name, value in changes.items()
            ):
                options.append(Candidate(index, tuple(sorted((name, int(v or 0)) for name, v in changes.items()))))
        return min(options, key=self.rank, default=None)

    def reaching(self, setting: Setting, schedule: Mapping[str, Kind]) -> "Space":
        """Returns a space that allows the stages and warps of `setting`, whatever the author wrote for this device."""
        knobs = dict(self.knobs)
        for name, kind in schedule.items():
            value = setting.get(name)
            if type(value) is int:
                knobs[name] = Knob(name, kind, (value,), may_grow=True)
        return Space(self.bases, list(knobs.values()), self.usable)

    def without(self, names: Collection[str]) -> "Space":
        return Space(self.bases, [knob for knob in self.knobs.values() if knob.name not in names], self.usable)

    def vouched(self) -> "Space":
        return Space(self.bases, [replace(knob, declared=True) for knob in self.knobs.values()], self.usable)

    def finer(self, compiles: Callable[[Candidate], bool]) -> "Space":
        """Gives each knob the next of its finer values, if that compiles."""
        knobs = []
        for knob in self.knobs.values():
            if knob.finer and compiles(Candidate(self.usable[0], ((knob.name, knob.finer[-1]),))):
                knob = replace(knob, values=(knob.finer[-1], *knob.values), finer=knob.finer[:-1])
            knobs.append(knob)
        return Space(self.bases, knobs, self.usable)

    def by_rank(self) -> Iterator[list[Candidate]]:
        """Yields every setting once, in groups of equal rank, the closest first."""
        seen = {self.identity(Candidate(base)) for base in range(len(self.bases))}
        stages = [name for name, knob in self.knobs.items() if knob.kind == "stages"]
        for names in (stages, list(self.knobs)):
            for count in range(1, len(names) + 1):
                ranked = sorted(self._changing(count, names), key=self.rank)
                for _, group in itertools.groupby(ranked, key=self.rank):
                    fresh = {self.identity(candidate): candidate for candidate in reversed(list(group))}
                    if unseen := [candidate for key, candidate in reversed(fresh.items()) if key not in seen]:
                        seen.update(fresh)
                        yield unseen

    def size(self) -> int:
        """Returns an upper bound on the number of settings."""
        return sum(math.prod(len(self.choices(base, name)) + 1 for name in self.knobs) for base in self.usable)

    def _changing(self, count: int, names: Sequence[str]) -> Iterator[Candidate]:
        for base in self.usable:
            for subset in itertools.combinations(sorted(names), count):
                for values in itertools.product(*(self.choices(base, name) for name in subset)):
                    yield Candidate(base, tuple(zip(subset, values, strict=True)))


def steps_from(setting: Setting, knob: Knob) -> Iterator[Setting]:
    """Yields the setting with the knob one value lower, and then with it one higher."""
    if setting.get(knob.name) in knob.values:
        at = knob.values.index(setting[knob.name])
        yield from ({**setting, knob.name: knob.values[i]} for i in (at - 1, at + 1) if 0 <= i < len(knob.values))


def bulk_of(sizes: Iterable[object]) -> int:
    """Multiplies a setting's tiles and stages, as a rough order of how much memory it needs."""
    return math.prod(size for size in sizes if type(size) is int and size)
