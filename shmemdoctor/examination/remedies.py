"""Builds the heal that `run` would make of a launch, with the code that `run` uses.

Searches for the settings that make one launch work, and for what its author could do where there is none.

Replaces a launch's estimates of speed by times on the GPU, in the process that holds its tensors.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from shmemdoctor.analysis.estimate import UnmodelledError
from shmemdoctor.analysis.ranking import Ranking, with_more_stages
from shmemdoctor.analysis.search import Search
from shmemdoctor.analysis.space import Candidate, Space
from shmemdoctor.examination.context import Context
from shmemdoctor.examination.measuring import Measurer
from shmemdoctor.examination.safety import LaunchEvaluator, SafetyCheck
from shmemdoctor.healing.room import Oversized, most_promising
from shmemdoctor.languages.interface import CapturedLaunch
from shmemdoctor.model import Choice, Config, Fix, Footprint, Heal, Launch, Veto
from shmemdoctor.model.footprint import HEALABLE, LAUNCH_OPTIONS


class Healed(NamedTuple):
    footprints: list[Footprint]
    """These are the launch's own, with the heal's in place of each config that it has healed."""
    heal: Heal | None = None
    reason: str | None = None
    """This is why there is none, if one was tried."""


def heal_of(
    launch: Launch, captured: CapturedLaunch, footprints: Sequence[Footprint], measurer: Measurer, prefer: Choice | None
) -> Healed:
    is_broken = launch.verdict == "broken"
    footprints, heals, reasons = list(footprints), [], []
    for config in _broken(launch) if is_broken else _oversized(launch):
        if (compilation := captured.healing(config, prefer, is_broken=is_broken)) is None:
            break
        found = measurer.measure_one(compilation, "binary")
        if found.heal:
            footprints[config] = found
            heals.append(replace(found.heal, config=config))
        else:
            reasons.append(_reason_in(found))
        if heals and not is_broken:  # the autotuner needs one config that fits, but none that is broken
            return Healed(footprints, heals[0])
    return Healed(footprints, None, reasons[0]) if reasons else Healed(footprints, next(iter(heals), None))


def _oversized(launch: Launch) -> list[int]:
    if launch.verdict != "fails" or launch.resource not in HEALABLE:
        return []
    indices = [index for index, config in enumerate(launch.configs) if config.resource in HEALABLE]
    return [indices[place] for place in most_promising([_described(launch.configs[index]) for index in indices])]


def _described(config: Config) -> Oversized:
    tiles = {name: value for name, value in config.setting.items() if name not in LAUNCH_OPTIONS}
    return Oversized(config.shared or 0, int(config.setting.get("num_warps") or 0), repr(tiles))


def _broken(launch: Launch) -> list[int]:
    """A compiler that aborts ends the program before any heal, and fewer stages mend no error in the kernel's code."""
    problems = {index: config.problem for index, config in enumerate(launch.configs) if config.problem}
    fatal = {index: problem for index, problem in problems.items() if problem.kind != "rejected"}
    deciding = fatal or dict(list(problems.items())[:1])  # an autotuner that has skipped them all launches the first
    is_hopeless = any(one.kind == "crash" or one.stage in (None, "frontend", "ttir") for one in deciding.values())
    return [] if is_hopeless else list(deciding)


def _reason_in(found: Footprint) -> str:
    if found.problem:
        return f"building it ended early ({found.problem.message.partition(chr(10))[0]})"
    return found.unhealed or "the compiler gave no answer"


_TIMED = 5


class Shortlist(NamedTuple):
    search: Search
    entries: list[tuple[Candidate, Fix]]
    """The fastest comes first."""
    unmodelled: str | None = None

    @property
    def fixes(self) -> tuple[Fix, ...]:
        return tuple(fix for _, fix in self.entries)

    def added_to(self, launch: Launch, *, is_timed: bool) -> Launch:
        fastest, rivals = next(iter(self.fixes), None), self.fixes if is_timed else ()
        return replace(launch, fastest=fastest, shortlist=rivals, unmodelled=self.unmodelled)


class Prescriber:
    def __init__(self, captured: CapturedLaunch, launch: Launch, measurer: Measurer, context: Context) -> None:
        self._captured, self._launch, self._measurer, self._context = captured, launch, measurer, context
        own = (veto for veto in context.vetoes if (veto.kernel, veto.source) == (captured.name, captured.source))
        self._vetoes = {veto.knob: veto.reason for veto in own}

    def search_in(self, space: Space, headroom: int = 0, *, is_checked: bool = True) -> Search:
        plan, device = self._context.plan, self._context.device
        safety = SafetyCheck(self._captured, space, self._measurer.pool.sibling(), plan, self._vetoes)
        evaluator = LaunchEvaluator(
            self._captured, self._launch, self._measurer, self._context, safety if is_checked else None
        )
        return Search(space, evaluator, replace(device, shared_memory=device.shared_memory - headroom))

    def closest(self, usable: Sequence[int]) -> tuple[Search, Fix | None]:
        """Tiles below those that the author listed come second, and a fit that leaves no headroom comes last."""
        listed, smaller = (self._captured.space(usable, below_listed=below) for below in (False, True))
        wanted = self._context.options.headroom.of(self._context.device.shared_memory)
        for headroom in dict.fromkeys((wanted, 0)):
            for space in (listed, smaller) if listed.knobs != smaller.knobs else (listed,):
                search = self.search_in(space, headroom)
                search.screen()
                if closest := search.closest():
                    return search, closest
        return search, None

    def shortlist(self, usable: Sequence[int], done: Search, closest: Fix, *, is_timed: bool) -> Shortlist:
        """Ranks the settings that are as safe as `closest` and leave as much headroom, which `done` has found."""
        start, device = done.candidate_of(closest), self._context.device
        if self._launch.generated:
            return Shortlist(done, [], "its grid and arguments are in the hands of torch.compile")
        if not self._captured.is_ranked:
            return Shortlist(done, [], "only the speed of kernels in Triton and Helion is modelled")
        if not start.changes or done.evaluator.refusal(start):  # the autotuner can choose, or the grid is wrong
            return Shortlist(done, [])
        space = with_more_stages(self._captured.space(usable, below_listed=True), self._captured.schedule, device)
        search = self.search_in(space, device.shared_memory - done.device.shared_memory)
        search.inherit(done)
        search.screen()
        if not search.space.knobs.keys() >= closest.changed_from.keys():
            return Shortlist(search, [])
        try:
            return Shortlist(search, Ranking(search, start).shortlist(_TIMED if is_timed else 1))
        except UnmodelledError as error:
            return Shortlist(search, [], str(error))

    def vetoes_any(self, fixes: Sequence[Fix | None], search: Search) -> bool:
        """Takes note of what the search has ruled out, and tells whether that includes a knob of these fixes."""
        self._vetoes |= {name: safety.reason for name, safety in search.vetoed.items()}
        return any(name in self._vetoes for fix in fixes if fix for name in fix.changed_from)

    def with_findings(self, launch: Launch, search: Search) -> Launch:
        """Adds how far the search went, and what it has ruled out."""
        return replace(
            launch,
            least=search.least(),
            search="cut_short" if search.cut_short else "complete",
            rejected=tuple(search.rejected),
            unproven=tuple(search.unproven),
            vetoes=tuple(Veto(self._captured.name, self._captured.source, *pair) for pair in self._vetoes.items()),
        )

    def author_fix(self, usable: Sequence[int], failed: Search) -> Fix | None:
        """Also turns the knobs that cut up a range but mean something more, such as the length of a chunk."""
        space = self._captured.space(usable, below_listed=True)
        chunks = {name: safety for name, safety in failed.vetoed.items() if safety.is_chunk}
        others = space.knobs.keys() - chunks.keys() - (failed.space.knobs.keys() - failed.vetoed.keys())
        fix = self.search_in(space.without(others), is_checked=False).closest() if chunks else None
        reasons = [
            chunks[name].reason.partition(": ")[2] for name in (fix.changed_from if fix else ()) if name in chunks
        ]
        return replace(fix, reason="; ".join(reasons), recipe=None) if fix and reasons else None
