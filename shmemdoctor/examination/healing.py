"""Finds the one setting that a failed launch goes on with. The program is waiting, so nothing else is worked out."""

import contextlib
from collections.abc import Callable
from dataclasses import replace
from typing import TypeVar

from shmemdoctor.analysis.limits import fits
from shmemdoctor.analysis.speed.recommending import with_recommendation
from shmemdoctor.analysis.verdicts import judge
from shmemdoctor.examination.context import Context
from shmemdoctor.examination.examiner import feed_watchdog
from shmemdoctor.examination.measuring import Measurer
from shmemdoctor.examination.prescriber import Prescriber, Shortlist
from shmemdoctor.isolation.worker import Outcome
from shmemdoctor.languages.interface import CapturedLaunch, Compilation, Failure
from shmemdoctor.model import Depth, Footprint, Launch

T = TypeVar("T")


class HealSearch:
    """This is the sink of a fork that makes the failed launch again."""

    def __init__(self, context: Context, failure: Failure, *, turns_tiles: bool, is_timed: bool) -> None:
        self._context, self._failure, self._turns_tiles, self._is_timed = context, failure, turns_tiles, is_timed
        self._measurer = Measurer(context.plan, None, heartbeat=feed_watchdog)
        self._launched: tuple[CapturedLaunch, Launch] | None = None

    def conclude(self) -> Launch:
        assert self._launched is not None
        with contextlib.closing(self._measurer.pool):
            return self._examine(*self._launched)

    def _examine(self, captured: CapturedLaunch, outline: Launch) -> Launch:
        device, excess = self._context.device, self._failure.excess
        compiles = excess is not None or self._failure.is_from_autotuner
        footprints = self._measurer.measure(captured.configs, "allocation" if compiles else "binary")
        launch = judge(outline, footprints, device, captured.dispatches())
        if self._failure.is_from_autotuner and launch.verdict != "fails":
            return launch
        usable = [number for number, found in enumerate(footprints) if not (compiles and found.problem)]
        usable.sort(key=lambda number: -(footprints[number].shared or 0) * fits(footprints[number], device))
        if excess:
            launch = replace(launch, verdict="fails", **vars(excess))
        prescriber = Prescriber(captured, launch, self._measurer, self._context)
        if not self._turns_tiles:
            space = captured.space(usable)
            tiles = {name for name, knob in space.knobs.items() if knob.kind == "tile"}
            search = prescriber.search_in(space.without(tiles))
            return replace(launch, closest=search.closest())
        task = self._context.task
        while True:
            search, closest = prescriber.closest(usable)
            smallest = search.smallest() if closest and task.prefer == "smallest" else None
            if prescriber.vetoes_any((closest, smallest), search):
                continue
            shortlist = Shortlist(search, [])
            if closest and task.finds_fastest:
                shortlist = prescriber.shortlist(usable, search, closest, is_timed=self._is_timed)
            if not prescriber.vetoes_any((closest, *shortlist.fixes), shortlist.search):
                break
        launch = prescriber.with_findings(replace(launch, closest=closest, smallest=smallest), search)
        return with_recommendation(shortlist.added_to(launch, is_timed=self._is_timed), task.prefer)

    def launched(self, launch: CapturedLaunch, *, warmup: bool = False) -> None:
        self._launched = launch, launch.outline()  # the last, since a hook may launch other kernels before it

    def loaded(self, launch: CapturedLaunch) -> None:
        self._launched = self._launched or (launch, launch.outline())

    def generated(self, launch: CapturedLaunch, *, is_optional: bool = False) -> None:
        self.launched(launch)

    def warn(self, code: str, message: str, site: str | None = None, advice: str | None = None) -> None:
        pass

    gap = warn

    def footprint(self, compilation: Compilation, depth: Depth) -> Footprint:
        return self._measurer.measure_one(compilation, depth)

    def blame(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def isolated(self, work: Callable[[], T]) -> Outcome[T]:
        return self._measurer.pool.run_alone(work, self._context.plan.timeout)
