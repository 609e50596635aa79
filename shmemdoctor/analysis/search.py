"""Finds the closest and the smallest working setting of a launch that fails, in the space of those that it may try.

The need is not monotone in any knob, so `closest` walks the settings in the order of their rank and measures them.
`smallest` measures all of a small space, and in a large one descends from the corner where every knob is least. Where
that descent finds nothing that fits, a large space is not walked at all.
"""

import itertools
import math
import operator
from collections.abc import Iterable, Iterator, Sequence
from typing import Protocol

from shmemdoctor.analysis.estimate import UnmodelledError, Work
from shmemdoctor.analysis.space import Candidate, Space, steps_from
from shmemdoctor.analysis.verdicts import DriverRefusal, blocks_per_sm, fits
from shmemdoctor.model import Device, Fix, Footprint, Refusal, Safety, Setting
from shmemdoctor.model.fix import GROUNDS

HEAVY_SPILL = 1024  # bytes of stack a thread
_SMALL_SPACE = 32
_MAX_MEASUREMENTS = 400
_MAX_SPILLING_BINARIES = 5
_MAX_CRASHES = 12
_RIVAL = 1.25  # times the least need: near enough that other warps may put it first
_HOPELESS = 2  # times the limit, with every changed knob already at its least
# Without tensor cores a dot is unrolled. These count the multiplications that each thread then has in straight code.
_SLOW_TO_COMPILE = 2**14  # ten seconds and more, for a binary that spills heavily
_TOO_LONG_TO_COMPILE = 2**16  # MesaNet's solver with one warp, which did not compile in the usual 120 s
_NOT_COMPILED = "was not compiled: with no tensor cores, its dots unroll into more code than compiles in time"


class Evaluator(Protocol):
    """A search uses the compiler and the interpreter through these methods."""

    def measure(self, candidates: Sequence[Candidate]) -> list[Footprint]: ...

    def compile(self, candidates: Sequence[Candidate]) -> list[Footprint]: ...

    def work(self, candidates: Sequence[Candidate]) -> list[Work | UnmodelledError]: ...

    def refusal(self, candidate: Candidate, *, as_written: bool = False) -> DriverRefusal | None:
        """Returns why the driver would refuse the compiled candidate, on its own grid or on the author's."""

    def describe(self, candidate: Candidate, fix: Fix) -> Fix:
        """Adds what only the launch knows: values that heuristics derive, and how to make the change."""

    def check_safety(self, candidate: Candidate) -> Safety:
        """Finds out whether the candidate computes what its base config does."""

    def objection(self, candidate: Candidate) -> Safety | None:
        """Returns what speaks against the candidate's knobs before anything is run, if anything does."""

    def unrolled(self, candidate: Candidate) -> int:
        """Returns how many multiplications a block does in straight code, or 0 if that is not known."""

    def out_of_time(self) -> bool: ...


class Search:
    def __init__(self, space: Space, evaluator: Evaluator, device: Device, *, is_patient: bool = False) -> None:
        """A search that `is_patient` also tries binaries that are too long for the usual time limit."""
        self.space, self.evaluator, self.device = space, evaluator, device
        self._too_long = math.inf if is_patient else _TOO_LONG_TO_COMPILE
        self.rejected: list[Refusal] = []
        self.unproven: list[Refusal] = []
        self.vetoed: dict[str, Safety] = {}
        self.cut_short = False
        self._crashes = 0
        self._recommended: object = None
        self._footprints: dict[frozenset[tuple[str, object]], tuple[Candidate, Footprint]] = {}
        self._fixes: dict[Candidate, Fix | None] = {}
        self._safety: dict[Candidate, Safety] = {}
        self._barred: dict[str, int] = {}  # a knob is unsafe at this value and below

    def screen(self) -> None:
        """Takes the knobs that are no tiles out of the space, so that they cost no measurements."""
        dropped = set()
        for name in (name for name, knob in self.space.knobs.items() if knob.kind == "tile"):
            step = self.space.first_step(name)
            safety = self.evaluator.objection(step) if step else None
            if step and safety:
                self._safety[step] = safety
                self._refuse(step)
                dropped.add(name)
        self._footprints.clear()
        self.space = self.space.without(dropped)

    def inherit(self, other: "Search") -> None:
        """Takes over what a search of the same launch has confirmed and ruled out."""
        self._fixes, self._safety, self._barred = dict(other._fixes), dict(other._safety), dict(other._barred)

    def closest(self) -> Fix | None:
        """Returns the first setting by rank that does not spill heavily, or else the one that spills least."""
        fixes: dict[Candidate, Fix] = {}
        for candidate in self._with_relief(self._slow_ones_last(self._fitting_by_rank())):
            # With as much work per thread and as many stages as a setting that spilled, it would spill too.
            if any(all(map(operator.ge, self._load(candidate), self._load(other))) for other in fixes):
                continue
            if fix := self.confirm(candidate):
                fixes[candidate] = fix
                if not fix.spills_heavily or len(fixes) == _MAX_SPILLING_BINARIES:
                    break
        best = min(fixes, key=lambda one: fixes[one].spills or 0, default=None)
        self._recommended = best and self.space.identity(best)
        return fixes[best] if best else None

    def _slow_ones_last(self, candidates: Iterable[Candidate]) -> Iterator[Candidate]:
        """A binary that is slow to compile is slow to run too, so it comes last unless only its stages differ."""
        slow = []
        for candidate in candidates:
            if not self.space.rank(candidate).more_than_stages_differ or self._unrolled(candidate) < _SLOW_TO_COMPILE:
                yield candidate
            else:
                slow.append(candidate)
        for candidate in sorted(slow, key=self._unrolled):
            if self.is_open(candidate) and not any(self._fixes.values()):
                yield candidate

    def _unrolled(self, candidate: Candidate) -> int:
        products = self.evaluator.unrolled(candidate)
        return products and products // (self.measure([candidate])[0].threads or products)

    def _with_relief(self, candidates: Iterable[Candidate]) -> Iterator[Candidate]:
        for candidate in candidates:
            relieved = self.space.relieved(candidate)
            if relieved and not fits(self.measure([relieved])[0], self.device):
                relieved = None
            if relieved and not self._fixes:
                self.evaluator.compile([candidate, relieved])  # side by side, since each takes seconds
            yield candidate
            if relieved and self._fixes.get(candidate):
                yield relieved

    def smallest(self) -> Fix | None:
        while True:
            barred = dict(self._barred)
            self._explore()
            for candidate, footprint in sorted(self._safe_so_far(), key=self._by_size):
                fix = self.confirm(candidate) if fits(footprint, self.device) else None
                if fix:
                    return fix
                if self._barred != barred:
                    break
            else:
                return None

    def candidate_of(self, fix: Fix) -> Candidate:
        return next(candidate for candidate, found in self._fixes.items() if found is fix)

    def least(self) -> int | None:
        """Returns the least need of a setting that was measured, and that nothing has ruled out."""
        safe = (footprint for _, footprint in self._safe_so_far())
        return min((footprint.shared for footprint in safe if footprint.shared is not None), default=None)

    def confirm(self, candidate: Candidate) -> Fix | None:
        """Returns the fix, if the candidate is safe, compiles to a binary and then still fits."""
        if candidate not in self._fixes:
            self._fixes[candidate] = None if self._stopped() else self._confirm(candidate)
        return self._fixes[candidate]

    def _confirm(self, candidate: Candidate) -> Fix | None:
        if self._unrolled(candidate) >= self._too_long:
            self.cut_short = True
            if all(one.reason != _NOT_COMPILED for one in self.unproven):
                self.unproven.append(self._refusal(candidate, Safety("unknown", _NOT_COMPILED)))
            return None
        if candidate not in self._safety:
            self._safety[candidate] = self.evaluator.check_safety(candidate)
            if not self._accepts(candidate):
                self._refuse(candidate)
        if not self._accepts(candidate):
            return None
        (binary,) = self.evaluator.compile([candidate])
        self._crashes += binary.problem is not None
        if binary.problem and binary.problem.kind == "timeout" and self._unrolled(candidate) >= _SLOW_TO_COMPILE:
            self._too_long = self._unrolled(candidate)
        if binary.shared is None or not fits(binary, self.device):
            return None
        # What the driver has against the author's own call, such as a missing allocator, is not the candidate's fault.
        refused = self.evaluator.refusal(candidate)
        if refused and (
            refused.excess.resource == "cooperative_grid" or not self.evaluator.refusal(candidate, as_written=True)
        ):
            self._safety[candidate] = Safety("unsuitable", f"is refused by the driver: {refused.cause.message}")
            self._refuse(candidate)
            return None
        safety = self._safety[candidate]
        fix = Fix(
            setting=self.space.setting(candidate),
            shared=binary.shared,
            evidence=GROUNDS[safety.kind].evidence,
            basis=GROUNDS[safety.kind].basis,
            reason=safety.reason,
            changed_from=self.space.written(candidate),
            listed=not self.space.rank(candidate).more_than_stages_differ,
            has_only_fewer_stages=self.space.only_lowers_stages(candidate),
            registers=binary.registers,
            spills=binary.spills,
            spills_heavily=(binary.spills or 0) > HEAVY_SPILL,
            blocks_per_sm=blocks_per_sm(binary, self.device),
        )
        return self.evaluator.describe(candidate, fix)

    def _accepts(self, candidate: Candidate) -> bool:
        grounds = GROUNDS.get(self._safety[candidate].kind)
        is_vouched = all(self.space.knobs[name].declared for name, _ in self.space.tiles_changed(candidate))
        return grounds is not None and (grounds.holds_at_any_size or is_vouched)

    def _refuse(self, candidate: Candidate) -> None:
        safety = self._safety[candidate]
        if blamed := tuple(change for change in candidate.changes if change[0] in safety.vetoed):
            candidate = Candidate(candidate.base, blamed)
        for name in safety.vetoed:
            self.vetoed.setdefault(name, safety)
            self._barred[name] = max(self.space.knobs[name].values)
        if any(
            one.reason == safety.objection and one.changed_from.keys() <= dict(candidate.changes).keys()
            for one in (*self.rejected, *self.unproven)
        ):
            return
        (self.rejected if safety.is_refuted else self.unproven).append(self._refusal(candidate, safety))

    def _refusal(self, candidate: Candidate, safety: Safety) -> Refusal:
        (footprint,) = self.measure([candidate])
        setting, written = self.space.setting(candidate), self.space.written(candidate)
        return Refusal(setting, written, footprint.shared, safety.objection, safety.fixed_grid)

    def is_open(self, candidate: Candidate) -> bool:
        if candidate in self._safety and not self._accepts(candidate):
            return False
        return all(value > self._barred.get(name, 0) for name, value in candidate.changes)

    def _safe_so_far(self) -> list[tuple[Candidate, Footprint]]:
        return [pair for pair in self._footprints.values() if self.is_open(pair[0]) and not pair[1].problem]

    def _stopped(self) -> bool:
        is_stopped = self.evaluator.out_of_time() or self._crashes >= _MAX_CRASHES
        self.cut_short |= is_stopped
        return is_stopped

    def measure(self, candidates: Iterable[Candidate]) -> list[Footprint]:
        keyed = [(self.space.identity(candidate), candidate) for candidate in candidates]
        missing = {key: candidate for key, candidate in keyed if key not in self._footprints}
        measured = self.evaluator.measure(list(missing.values()))
        for (key, candidate), footprint in zip(missing.items(), measured, strict=True):
            self._footprints[key] = candidate, footprint
        return [self._footprints[key][1] for key, _ in keyed]

    def _fitting_by_rank(self) -> Iterator[Candidate]:
        listed = [Candidate(base) for base in self.space.usable]  # one fits where another crashes the compiler
        yield from (one for one, found in zip(listed, self.measure(listed), strict=True) if fits(found, self.device))
        for group in self.space.by_rank():
            if self._stopped() or len(self._footprints) > _MAX_MEASUREMENTS:
                self.cut_short = True
                yield from self._fitting_found_by_descent()
                return
            if self.space.rank(group[0]).more_than_stages_differ and self._is_hopeless():
                return
            hopeful = self._hopeful([candidate for candidate in group if self.is_open(candidate)])
            pairs = [pair for pair in zip(hopeful, self.measure(hopeful), strict=True) if fits(pair[1], self.device)]
            pairs.sort(key=lambda pair: (-(pair[1].shared or 0), self._work_per_thread(pair[0])))
            yield from (candidate for candidate, _ in pairs if self.is_open(candidate))

    def _is_hopeless(self) -> bool:
        """Tells whether no config fits with its knobs turned right down, with any warps, nor anything near the best."""
        if self.space.size() <= _SMALL_SPACE or self._has_seen_a_fit():
            return False
        corners = [self.space.setting(self._corner(Candidate(base), self.space.knobs)) for base in self.space.usable]
        for settings in (corners, [other for corner in corners for other in self._other_warps(corner)]):
            footprints = self.measure(filter(None, map(self.space.nearest, settings)))
            # A corner that does not compile says nothing of the settings above it.
            if any(found.problem or fits(found, self.device) for found in footprints):
                return False
        self._explore()
        return not self._has_seen_a_fit() and not self.cut_short

    def _has_seen_a_fit(self) -> bool:
        return any(fits(footprint, self.device) for _, footprint in self._safe_so_far())

    def _fitting_found_by_descent(self) -> Iterator[Candidate]:
        self._explore()
        pairs = [pair for pair in self._safe_so_far() if fits(pair[1], self.device)]
        pairs.sort(key=lambda pair: (self.space.rank(pair[0]), -(pair[1].shared or 0)))
        yield from (candidate for candidate, _ in pairs if self.is_open(candidate))

    def _hopeful(self, group: list[Candidate]) -> list[Candidate]:
        """Drops the candidates whose knobs, all turned right down, still need several times the limit."""
        if self.space.size() <= _SMALL_SPACE or all(len(candidate.changes) == 1 for candidate in group):
            return group
        corners = [self._corner(candidate, dict(candidate.changes)) for candidate in group]
        pairs, most = zip(group, self.measure(corners), strict=True), _HOPELESS * self.device.shared_memory
        return [candidate for candidate, corner in pairs if (corner.shared or 0) <= most]

    def _corner(self, candidate: Candidate, names: Iterable[str]) -> Candidate:
        base, least = self.space.bases[candidate.base], {}
        for name in names:
            values = [v for v in self.space.choices(candidate.base, name) if v > self._barred.get(name, 0)]
            if self.space.knobs[name].kind != "warps" and values and values[0] < int(base[name] or 0):
                least[name] = values[0]
        return candidate.changed(**least)

    def _explore(self) -> None:
        """Measures enough settings to have met the smallest."""
        listed = [Candidate(base) for base in self.space.usable]
        self.measure(listed)
        if self.space.size() <= _SMALL_SPACE:
            self.measure(filter(self.is_open, itertools.chain.from_iterable(self.space.by_rank())))
            return
        self.measure(self._canonical(self.space.setting(self._corner(base, self.space.knobs)) for base in listed))
        reached, warps = None, self.space.warps and self.space.warps.name
        while (pairs := self._safe_so_far()) and not self._stopped():
            best = min(pairs, key=self._by_size)
            if self._by_size(best)[:3] == reached:
                return
            reached = self._by_size(best)[:3]
            setting = self.space.setting(best[0])
            near = self._canonical(self._neighbours(setting))
            for candidate, footprint in zip(near, self.measure(near), strict=True):
                other = self.space.setting(candidate)
                is_rival = 1 < (footprint.shared or 0) / (best[1].shared or 1) < _RIVAL
                if is_rival and any(other[name] != setting[name] for name in other if name != warps):
                    self.measure(self._canonical(self._other_warps(other)))

    def _other_warps(self, setting: Setting) -> list[Setting]:
        warps = self.space.warps
        return [{**setting, warps.name: value} for value in warps.values] if warps else []

    def _neighbours(self, setting: Setting) -> Iterator[Setting]:
        """Layouts turn on the warps and on how a tile divides among them: that is where a larger tile can need less."""
        warps = self.space.warps
        yield from self._other_warps(setting)
        for knob in self.space.knobs.values():
            if knob is not warps:
                for step in steps_from(setting, knob):
                    yield step
                    yield from steps_from(step, warps) if warps else ()

    def _canonical(self, settings: Iterable[Setting]) -> list[Candidate]:
        return [found for found in map(self.space.nearest, settings) if found and self.is_open(found)]

    def _by_size(self, pair: tuple[Candidate, Footprint]) -> tuple[object, ...]:
        candidate, footprint = pair
        return (
            not fits(footprint, self.device),
            footprint.shared,
            footprint.tensor_memory or 0,
            self.space.identity(candidate) != self._recommended,
            self.space.rank(candidate),
            self._work_per_thread(candidate),
        )

    def _load(self, candidate: Candidate) -> list[float]:
        setting = self.space.setting(candidate)
        stages = (setting.get(name) for name, knob in self.space.knobs.items() if knob.kind == "stages")
        return [self._work_per_thread(candidate), *(float(value or 0) for value in stages)]

    def _work_per_thread(self, candidate: Candidate) -> float:
        setting = self.space.setting(candidate)
        tiles = (setting.get(name) for name, knob in self.space.knobs.items() if knob.kind == "tile")
        warps = setting.get(self.space.warps.name) if self.space.warps else 1
        return math.prod(value for value in tiles if type(value) is int) / int(warps or 1)
