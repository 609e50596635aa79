"""Gives the search the real compiler and the interpreter for one launch."""

from collections.abc import Sequence
from dataclasses import replace

from shmemdoctor.analysis.search import Safety
from shmemdoctor.analysis.space import Candidate, Space
from shmemdoctor.examination.context import Context
from shmemdoctor.examination.measuring import Measurer, TritonCompilation
from shmemdoctor.examination.safety import SafetyCheck
from shmemdoctor.languages.triton.fixes import edits
from shmemdoctor.languages.triton.launch import TritonLaunch
from shmemdoctor.model import Fix, Footprint, Launch, Problem

_SEARCH_SECONDS = 300
_UNBOUND = Footprint(problem=Problem("error", "a heuristic or a hook refuses this setting"))


class LaunchEvaluator:
    def __init__(
        self, subject: TritonLaunch, space: Space, measurer: Measurer, context: Context, launch: Launch
    ) -> None:
        self._subject, self._space, self._measurer, self._launch = subject, space, measurer, launch
        self._allowance = measurer.pool.seconds_spent + min(_SEARCH_SECONDS, context.plan.timeout * context.plan.jobs)
        self._prover = SafetyCheck(subject, space, measurer.pool.sibling(), context, launch.site)

    def measure(self, candidates: Sequence[Candidate]) -> list[Footprint]:
        kernels = [self._kernel(candidate) for candidate in candidates]
        footprints = iter(self._measurer.measure([kernel for kernel in kernels if kernel], "allocation"))
        return [next(footprints) if kernel else _UNBOUND for kernel in kernels]

    def compile(self, candidate: Candidate) -> Footprint:
        return self._measurer.measure_one(self._subject.kernel(candidate), "binary")

    def describe(self, candidate: Candidate, fix: Fix) -> Fix:
        return replace(
            fix,
            setting=self._subject.shown(candidate, fix.setting),
            edits=tuple(edits.edits(self._subject, candidate, fix.changed_from, self._launch)),
            recipe=edits.recipe(self._subject, candidate, fix.changed_from),
        )

    def check_safety(self, candidate: Candidate) -> Safety | None:
        return self._prover.check_safety(candidate)

    def out_of_time(self) -> bool:
        return self._measurer.pool.seconds_spent > self._allowance

    def _kernel(self, candidate: Candidate) -> TritonCompilation | None:
        try:
            return None if self._subject.is_pruned(candidate) else self._subject.kernel(candidate)
        except Exception:  # raised by the user's heuristics or hooks, which never expected this setting
            return None
