"""Gives the search the real compiler and the interpreter for one launch."""

from collections.abc import Sequence
from dataclasses import replace

from shmemdoctor.analysis.dispatch import Refused, refusal_of
from shmemdoctor.analysis.search import Safety
from shmemdoctor.analysis.space import Candidate
from shmemdoctor.analysis.speed.work import UnmodelledError, Work
from shmemdoctor.examination.context import Context
from shmemdoctor.examination.measuring import Measurer
from shmemdoctor.examination.safety import SafetyCheck
from shmemdoctor.languages.interface import CapturedLaunch, Goal
from shmemdoctor.model import Fix, Footprint, Launch, Problem

_SEARCH_SECONDS = 300


class LaunchEvaluator:
    def __init__(
        self, captured: CapturedLaunch, launch: Launch, measurer: Measurer, context: Context, safety: SafetyCheck | None
    ) -> None:
        """With no `safety`, every candidate passes. That is for finding what the kernel's author could change."""
        self._captured, self._launch, self._measurer, self._safety = captured, launch, measurer, safety
        self._device, plan = context.device, context.plan
        self._allowance = measurer.pool.seconds_spent + min(_SEARCH_SECONDS, plan.timeout * plan.jobs)

    def measure(self, candidates: Sequence[Candidate], goal: Goal = "allocation") -> list[Footprint]:
        kernels = [self._captured.compilation(candidate) for candidate in candidates]
        footprints = iter(self._measurer.measure([one for one in kernels if not isinstance(one, Problem)], goal))
        return [Footprint(problem=one) if isinstance(one, Problem) else next(footprints) for one in kernels]

    def compile(self, candidates: Sequence[Candidate]) -> list[Footprint]:
        return self.measure(candidates, "binary")

    def work(self, candidates: Sequence[Candidate]) -> list[Work | UnmodelledError]:
        return list(map(self._work, candidates, self.measure(candidates, "code")))

    def _work(self, candidate: Candidate, footprint: Footprint) -> Work | UnmodelledError:
        if not footprint.code:
            return UnmodelledError(f"{self._captured.compiler} does not show its IR")
        try:
            return self._captured.work(candidate, footprint.code)
        except UnmodelledError as error:
            return error
        except Exception as error:  # IR of a form that no rule foresaw must not cost the launch its fix
            return UnmodelledError(f"its IR could not be read ({type(error).__name__})")

    def refusal(self, candidate: Candidate, *, as_written: bool = False) -> Refused | None:
        dispatch = self._captured.dispatch(Candidate(candidate.base) if as_written else candidate)
        return refusal_of(self.compile([candidate])[0], dispatch, self._device)

    def describe(self, candidate: Candidate, fix: Fix) -> Fix:
        return self._captured.describe(
            candidate, fix if self._safety else replace(fix, basis="unchecked"), self._launch
        )

    def check_safety(self, candidate: Candidate) -> Safety:
        return self._safety.check(candidate) if self._safety else Safety("schedule_only")

    def objection(self, candidate: Candidate) -> Safety | None:
        return self._safety.objection(candidate) if self._safety else None

    def out_of_time(self) -> bool:
        return self._measurer.pool.seconds_spent > self._allowance
