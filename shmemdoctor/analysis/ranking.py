"""Finds the fastest safe setting that fits, asking the compiler as little as it can, and chooses what to recommend.

Each setting has an estimate, which gets better in three steps: from the IR of its tiles, with its exact bytes, and
with the registers of its binary. Only the settings that lead take the next step.
"""

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

from shmemdoctor.analysis.estimate import UnmodelledError, Work, estimate, guessed_pipeline, with_guessed_registers
from shmemdoctor.analysis.search import HEAVY_SPILL, Search
from shmemdoctor.analysis.space import Candidate, Kind, Knob, Space, steps_from
from shmemdoctor.analysis.verdicts import fits
from shmemdoctor.model import Choice, Device, Fix, Footprint, Launch, Refusal, Run, Setting, Speed

_LAUNCH_CYCLES = 35_000  # about 20 µs, which Python takes to make a launch: a kernel gains nothing below that
_USUAL_WARPS, _USUAL_STAGES, _USUAL_STAGES_ON_AMD = (4, 8), 4, 2
_UNUSUAL_WARPS = 1.25  # times the estimate, for a number of warps at which the model was not fitted
_MOST_SEEDS, _MOST_TILINGS, _MOST_ALLOCATIONS, _SPARE_BINARIES, _MOST_REFUSALS = 6, 48, 24, 2, 4
_LESS_EFFICIENT = 1.5  # times the cycles that `closest` spends on a flop, on a full GPU
_NEAR_ENOUGH = 1.05  # times the leader's estimate, within which a compiled setting saves compiling another
_CLEARLY_FASTER = {"estimated": 1.1, "timed": 1.03}
_LAUNCH_MILLISECONDS = 0.02  # which Python takes to make a launch: a kernel gains nothing below that

Tiling = frozenset[tuple[str, object]]


def with_more_stages(space: Space, schedule: Mapping[str, Kind], device: Device) -> Space:
    options = (name for name, kind in schedule.items() if kind == "stages" and name in space.bases[0])
    knobs = {name: Knob(name, "stages", (1,)) for name in options} | space.knobs
    for name, knob in knobs.items():
        if knob.kind == "stages":
            most = max(_USUAL_STAGES_ON_AMD if device.is_amd else _USUAL_STAGES, *knob.values)
            knobs[name] = replace(knob, values=tuple(range(1, most + 1)), may_grow=True)
    return Space(space.bases, list(knobs.values()), space.usable)


class Ranking:
    def __init__(self, search: Search, closest: Candidate) -> None:
        self._search, self._space, self._device, self._closest = search, search.space, search.device, closest
        self._tiles = [knob for knob in self._space.knobs.values() if knob.kind == "tile"]
        self._schedule = [knob for knob in self._space.knobs.values() if knob.kind != "tile"]
        self._works: dict[Tiling, Work | None] = {}
        self._tilings: dict[Candidate, Tiling] = {}
        self._measured: dict[Candidate, Footprint] = {}
        self._costs: dict[Candidate, tuple[float, float] | None] = {}
        self._most_per_flop = math.inf
        self._refused: set[Candidate] = set()
        self._explored: set[Tiling] = set()

    def shortlist(self, length: int) -> list[tuple[Candidate, Fix]]:
        """Returns confirmed settings, the fastest first, and `closest` among them. Raises UnmodelledError."""
        if not self._device.vector_flops:
            raise UnmodelledError(f"the catalogue has no rates for {self._device.arch}")
        start = self._space.setting(self._closest)
        (work,) = self._search.evaluator.work([self._closest])
        if isinstance(work, UnmodelledError):
            raise work
        self._works[self._tiling(start)] = work
        self._tilings[self._closest] = self._tiling(start)
        self._note([self._closest], self._search.evaluator.compile([self._closest]))
        found: dict[Candidate, None] = {self._closest: None}
        if self._order(self._closest)[0] > _LAUNCH_CYCLES:
            self._add_schedules(start, work)
            self._read(self._seeds(start))
            found |= self._confirmed(length)
        fixes = ((one, self._search.confirm(one)) for one in sorted(found, key=self._order))
        return [(one, replace(fix, speed=self._speed(one))) for one, fix in fixes if fix]

    def _speed(self, candidate: Candidate) -> Speed:
        gain = self._order(self._closest)[0] / self._order(candidate)[0]
        work = self._works[self._tilings[self._closest]]
        is_small = work is not None and 2 * work.programs < self._device.multiprocessors
        return Speed("estimated", self._device.name, round(gain, 2), is_small_launch=is_small)

    def _confirmed(self, length: int) -> dict[Candidate, None]:
        for _ in range(_MOST_REFUSALS):
            leaders = self._compiled_leaders(length)
            refused = [one for one in leaders if not self._search.confirm(one)]
            self._refused.update(refused)
            if not refused:
                break
        return dict.fromkeys(one for one in leaders if one not in refused)

    def _compiled_leaders(self, length: int) -> list[Candidate]:
        spare = length + _SPARE_BINARIES
        while True:
            ranked = self._ranked(length)
            compiled = [one for one in ranked if self._is_compiled(one)][:length]
            wanted = [one for one in ranked[:length] if not self._is_compiled(one)][:spare]
            if len(compiled) == length and self._order(compiled[-1])[0] > _LAUNCH_CYCLES:
                wanted = [one for one in wanted if self._order(one)[0] * _NEAR_ENOUGH < self._order(compiled[-1])[0]]
            if not wanted or self._search.evaluator.out_of_time():
                return compiled
            spare -= len(wanted)
            self._note(wanted, self._search.evaluator.compile(wanted))

    def _ranked(self, length: int) -> list[Candidate]:
        """Returns the settings that fit, once those that lead have exact bytes and no unread tiles beside them."""
        while True:
            ranked = sorted((one for one in self._tilings if self._is_hopeful(one)), key=self._order)
            unmeasured = [one for one in ranked[:length] if one not in self._measured]
            if ranked and self._tilings[ranked[0]] not in self._explored and len(self._works) < _MOST_TILINGS:
                self._explored.add(self._tilings[ranked[0]])
                self._read(self._neighbours(self._space.setting(ranked[0])))
            elif unmeasured and len(self._measured) < _MOST_ALLOCATIONS + length:
                self._note(unmeasured, self._search.measure(unmeasured))
            else:
                return [one for one in ranked if one in self._measured]

    def _is_hopeful(self, candidate: Candidate) -> bool:
        if candidate not in self._costs:
            self._costs[candidate] = self._cost(candidate)
        is_open = candidate == self._closest or (candidate not in self._refused and self._search.is_open(candidate))
        return is_open and self._costs[candidate] is not None

    def _is_compiled(self, candidate: Candidate) -> bool:
        return self._measured[candidate].measured == "binary"

    def _order(self, candidate: Candidate) -> tuple[float, float, object]:
        cost = self._costs.get(candidate) or self._cost(candidate)
        assert cost is not None
        return *cost, self._space.rank(candidate)

    def _cost(self, candidate: Candidate) -> tuple[float, float] | None:
        work, setting = self._works[self._tilings[candidate]], self._space.setting(candidate)
        assert work is not None
        footprint = self._footprint(candidate, work)
        if not fits(footprint, self._device):
            return None
        # What heavy spills cost is beyond the model, so such a setting only competes with another one.
        most_spills = max(HEAVY_SPILL, self._measured[self._closest].spills or 0)
        if footprint.measured == "binary" and (footprint.spills or 0) > most_spills:
            return None
        cycles, at_full_load = estimate(work, footprint, self._stages(setting), self._device)
        # The setting will also serve larger launches than this one, so it must not be much worse at those.
        if candidate == self._closest:
            self._most_per_flop = _LESS_EFFICIENT * at_full_load / work.flops if work.flops else math.inf
        elif at_full_load > self._most_per_flop * max(work.flops, 1):
            return None
        warps = self._warps(setting)
        is_usual = warps in _USUAL_WARPS or candidate == self._closest or warps == self._warps(self._base(candidate))
        doubt = 1 if is_usual else _UNUSUAL_WARPS
        return max(cycles * doubt, _LAUNCH_CYCLES), at_full_load * doubt

    def _footprint(self, candidate: Candidate, work: Work) -> Footprint:
        """Fills in what is not measured yet, from a setting with the same tiles if there is one."""
        setting, tiling = self._space.setting(candidate), self._tilings[candidate]
        measured = ((one, found) for one, found in self._measured.items() if found.shared is not None)
        alike = [(self._space.setting(one), found) for one, found in measured if self._tilings[one] == tiling]
        footprint = self._measured.get(candidate)
        if footprint is None:
            rests = (
                (found.shared or 0) - self._pipeline(work, other)
                for other, found in alike
                if (self._stages(other) > 1) == (self._stages(setting) > 1)
            )
            shared = max(0, self._pipeline(work, setting) + min(rests, default=0))
            footprint = Footprint(int(shared), threads=self._warps(setting) * self._device.warp_size)
        if footprint.registers:
            return footprint
        footprint = replace(footprint, uses_tensor_cores=self._measured[self._closest].uses_tensor_cores)
        for other, found in alike:
            is_alike = self._warps(other) == self._warps(setting) and min(map(self._stages, (other, setting))) > 1
            if found.registers and is_alike:
                return replace(footprint, registers=found.registers, spills=found.spills)
        return with_guessed_registers(work, footprint, self._stages(setting), self._device)

    def _pipeline(self, work: Work, setting: Setting) -> float:
        return guessed_pipeline(work, self._stages(setting), self._warps(setting), self._device)

    def _note(self, candidates: list[Candidate], footprints: list[Footprint]) -> None:
        self._measured.update(zip(candidates, footprints, strict=True))
        changed = {self._tilings[one] for one in candidates}
        self._costs = {one: cost for one, cost in self._costs.items() if self._tilings[one] not in changed}

    def _read(self, settings: Iterable[Setting]) -> None:
        fresh: dict[Tiling, Candidate] = {}
        for setting in settings:
            candidate = self._space.nearest(setting)
            if candidate and self._tiling(setting) not in self._works and self._search.is_open(candidate):
                # The IR does not depend on the schedule, so the author's is asked for, and the cache serves them all.
                fresh[self._tiling(setting)] = Candidate(candidate.base, tuple(self._space.tiles_changed(candidate)))
        works = self._search.evaluator.work(list(fresh.values()))
        for (tiling, candidate), work in zip(fresh.items(), works, strict=True):
            self._works[tiling] = work if isinstance(work, Work) else None
            if isinstance(work, Work):
                self._add_schedules(self._space.setting(candidate), work)

    def _add_schedules(self, setting: Setting, work: Work) -> None:
        known = {self._space.identity(one) for one in self._tilings}
        for values in itertools.product(*(knob.values for knob in self._schedule)):
            varied = setting | {knob.name: value for knob, value in zip(self._schedule, values, strict=True)}
            candidate = self._space.nearest(varied)
            if candidate is None or self._space.identity(candidate) in known:
                continue
            # A pipeline moves loads ahead of earlier trips' stores, so such a loop gets no more stages than it had.
            if not (work.loads_own_stores and self._has_more_stages(candidate)):
                self._tilings[candidate] = self._tiling(setting)

    def _seeds(self, start: Setting) -> list[Setting]:
        """Returns the listed configs that no turn of a knob reaches."""
        fixed = [name for name in start if name not in self._space.knobs]
        bases = (self._space.bases[index] for index in self._space.usable)
        others = {tuple(map(base.get, fixed)): base for base in bases}
        others.pop(tuple(map(start.get, fixed)), None)
        return list(others.values())[:_MOST_SEEDS]

    def _neighbours(self, setting: Setting) -> Iterator[Setting]:
        """Yields the tiles one step away, and those where one grows as another shrinks."""
        for knob in self._tiles:
            for step in steps_from(setting, knob):
                yield step
                if int(step[knob.name] or 0) > int(setting[knob.name] or 0):
                    for other in (one for one in self._tiles if one is not knob):
                        yield from itertools.islice(steps_from(step, other), 1)

    def _tiling(self, setting: Setting) -> Tiling:
        schedule = {knob.name for knob in self._schedule}
        return frozenset(pair for pair in setting.items() if pair[0] not in schedule)

    def _base(self, candidate: Candidate) -> Setting:
        return self._space.bases[candidate.base]

    def _has_more_stages(self, candidate: Candidate) -> bool:
        changes = ((name, value) for name, value in candidate.changes if self._space.knobs[name].kind == "stages")
        return any(value > int(self._base(candidate)[name] or 0) for name, value in changes)

    def _stages(self, setting: Setting) -> int:
        """A constexpr that gives a loop its stages comes after the option, and overrides it."""
        return [1, *(int(setting[knob.name] or 1) for knob in self._schedule if knob.kind == "stages")][-1]

    def _warps(self, setting: Setting) -> int:
        return int(setting[self._space.warps.name] or 1) if self._space.warps else _USUAL_WARPS[0]


def with_recommendation(launch: Launch, prefer: Choice | None) -> Launch:
    speed = launch.fastest.speed if launch.fastest else None
    is_faster = speed is not None and speed.gain >= _CLEARLY_FASTER[speed.method]
    choice: Choice = prefer or ("fastest" if is_faster else "closest")
    if launch.generated or not getattr(launch, choice):  # a graph is only compiled again with `closest`
        choice = "closest"
    return replace(launch, recommended=choice if launch.closest else None)


def with_times(
    launch: Launch, times: Sequence[tuple[Fix, float | str | None]], card: str, prefer: Choice | None
) -> Launch:
    """Ranks settings by their milliseconds. `closest` comes first, and one that wrote other results has a text."""
    taken = [(fix, time) for fix, time in times if isinstance(time, float)]
    usual = max(taken[0][1], _LAUNCH_MILLISECONDS)
    is_small = any(fix.speed and fix.speed.is_small_launch for fix, _ in taken)
    fixes = []
    for fix, time in taken:
        gain = round(usual / max(time, _LAUNCH_MILLISECONDS), 3)
        fixes.append(replace(fix, speed=Speed("timed", card, gain, round(time, 4), is_small)))
    ranked = sorted(fixes, key=lambda fix: -fix.speed.gain if fix.speed else 0)
    reason = f"gives other results than the closest setting on the {card}"
    wrong = [Refusal(fix.setting, fix.changed_from, fix.shared, reason) for fix, time in times if isinstance(time, str)]
    launch = replace(launch, closest=fixes[0], fastest=ranked[0], shortlist=tuple(ranked))
    if launch.smallest and any(one.setting == launch.smallest.setting for one in wrong):
        launch = replace(launch, smallest=launch.closest)
    return with_recommendation(replace(launch, rejected=(*launch.rejected, *wrong)), prefer)


def with_one_answer_for_each_kind(runs: Sequence[Run]) -> list[Run]:
    """Neither a fixes file nor a patch tells GPUs of one architecture and limit apart, so the largest decides."""

    def kind(run: Run, launch: Launch) -> object:
        closest = launch.closest and (launch.closest.setting, launch.closest.shared)
        return run.subject, run.triton, run.device.kind, launch.identity.outline, repr(closest)

    def answered(run: Run, launch: Launch) -> Launch:
        leader = leaders.get(kind(run, launch), launch) if launch.fastest else launch
        return replace(launch, fastest=leader.fastest, recommended=leader.recommended)

    ordered = sorted(runs, key=lambda run: (run.executed_on is not None, run.device.multiprocessors))
    leaders = {kind(run, launch): launch for run in ordered for launch in run.launches if launch.fastest}
    return [replace(run, launches=tuple(answered(run, launch) for launch in run.launches)) for run in runs]
