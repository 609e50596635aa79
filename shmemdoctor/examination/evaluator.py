"""Gives the search the real compiler and the interpreter for one launch."""

from collections.abc import Sequence

from shmemdoctor.analysis.search import Safety
from shmemdoctor.analysis.space import Candidate, Space
from shmemdoctor.examination.measuring import Measurer
from shmemdoctor.examination.safety import SafetyCheck
from shmemdoctor.languages.interface import CapturedLaunch, Goal
from shmemdoctor.model import Fix, Footprint, Launch, Problem
from shmemdoctor.protocol import Plan

_SEARCH_SECONDS = 300


class LaunchEvaluator:
    def __init__(self, captured: CapturedLaunch, launch: Launch, space: Space, measurer: Measurer, plan: Plan) -> None:
        self._captured, self._launch, self._measurer = captured, launch, measurer
        self._allowance = measurer.pool.seconds_spent + min(_SEARCH_SECONDS, plan.timeout * plan.jobs)
        self._safety = SafetyCheck(captured, space, measurer.pool.sibling(), plan, launch.site)

    def measure(self, candidates: Sequence[Candidate], goal: Goal = "allocation") -> list[Footprint]:
        kernels = [self._captured.compilation(candidate) for candidate in candidates]
        footprints = iter(self._measurer.measure([one for one in kernels if not isinstance(one, Problem)], goal))
        return [Footprint(problem=one) if isinstance(one, Problem) else next(footprints) for one in kernels]

    def compile(self, candidate: Candidate) -> Footprint:
        return self.measure([candidate], "binary")[0]

    def describe(self, candidate: Candidate, fix: Fix) -> Fix:
        return self._captured.describe(candidate, fix, self._launch)

    def check_safety(self, candidate: Candidate) -> Safety:
        return self._safety.check(candidate)

    def out_of_time(self) -> bool:
        return self._measurer.pool.seconds_spent > self._allowance
