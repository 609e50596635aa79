"""Gives the search the real compiler for one launch, and decides whether a candidate is safe.

A candidate is safe if it computes what the author's setting does. The kernel's code is asked first, and then a test.
"""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import replace

from shmemdoctor.analysis.estimate import UnmodelledError, Work
from shmemdoctor.analysis.search import Safety
from shmemdoctor.analysis.space import Candidate, Space
from shmemdoctor.analysis.verdicts import Refused, refusal_of
from shmemdoctor.examination.context import Context
from shmemdoctor.examination.measuring import Measurer
from shmemdoctor.flags import DEFAULT_TIMEOUT
from shmemdoctor.languages.interface import CapturedLaunch, Goal, TestResult
from shmemdoctor.model import Fix, Footprint, Launch, Problem
from shmemdoctor.protocol import Plan
from shmemdoctor.store.cache import FootprintCache
from shmemdoctor.system import debug
from shmemdoctor.system.workers import Pool

_SEARCH_SECONDS = 300


class SafetyCheck:
    def __init__(
        self, captured: CapturedLaunch, space: Space, pool: Pool, plan: Plan, vetoes: Mapping[str, str]
    ) -> None:
        """`vetoes` holds the knobs that another launch has ruled out, each with its reason."""
        self._captured, self._space, self._pool, self._vetoes = captured, space, pool, vetoes
        self._cache = FootprintCache(plan.cache, plan.folder)
        self._test = functools.cache(self._run_test)

    def objection(self, candidate: Candidate) -> Safety | None:
        """Returns what rules out a knob at every value, without running anything."""
        facts = self._captured.structure(candidate)
        if facts.kind == "impure":
            return Safety("different", f"is not safe: {facts.reason}", facts.knobs, facts.is_gridded, facts.is_chunk)
        if vetoed := next((name for name, _ in candidate.changes if name in self._vetoes), None):
            return Safety("different", self._vetoes[vetoed], (vetoed,))
        if facts.kind == "unknown" and not all(self._space.knobs[name].declared for name in facts.knobs):
            return Safety("unknown", f"is unproven: {facts.reason}")
        return None

    def check(self, candidate: Candidate) -> Safety:
        facts = self._captured.structure(candidate)
        if facts.kind == "schedule_only":
            return Safety("schedule_only")
        if facts.kind == "unsuitable":
            return Safety("different", f"is not safe: {facts.reason}")
        if objection := self.objection(candidate):
            return objection
        changed = self._space.tiles_changed(candidate)
        whole = Candidate(candidate.base, tuple(changed)) if changed else candidate
        results = [self._test(whole)]
        # A tile is tested alone to find which one is to blame, or where another may be all that crossed a boundary.
        for name, value in changed:
            single, is_wanted = Candidate(candidate.base, ((name, value),)), results[0].outcome == "different"
            if (is_wanted or name in facts.knobs) and self._captured.structure(single).kind != "unsuitable":
                results.append(self._test(single))
                if results[-1].outcome == "different":
                    return Safety("different", results[-1].reason, (name,))
        if results[0].outcome == "different":
            return Safety("different", results[0].reason)
        unanswered = next((result.reason for result in results if result.outcome != "same"), None)
        if facts.kind == "pure":
            return Safety("pure" if unanswered else "pure_and_tested", facts.reason)
        if unanswered:
            return Safety("unknown", f"is unproven: {facts.reason}, and the test gave no answer: {unanswered}")
        return Safety("pure_and_tested" if facts.kind == "doubtful" else "tested", facts.reason)

    def _run_test(self, candidate: Candidate) -> TestResult:
        # The test counts its own work. This limit only ends a kernel that hangs without touching memory.
        outcome = self._pool.run_alone(
            functools.partial(self._captured.compare, candidate, self._cache), DEFAULT_TIMEOUT
        )
        return outcome.value or TestResult("unknown", f"the CPU interpreter {outcome.detail.splitlines()[-1]}")


class LaunchEvaluator:
    def __init__(
        self, captured: CapturedLaunch, launch: Launch, measurer: Measurer, context: Context, safety: SafetyCheck | None
    ) -> None:
        """With no `safety`, every candidate passes. That is for finding what the kernel's author could change."""
        self._captured, self._launch, self._measurer, self._safety = captured, launch, measurer, safety
        self._device, plan = context.device, context.plan
        self._allowance = measurer.pool.seconds_spent + min(_SEARCH_SECONDS, context.options.timeout * plan.jobs)

    def measure(self, candidates: Sequence[Candidate], goal: Goal = "allocation") -> list[Footprint]:
        kernels = [self._captured.compilation(candidate) for candidate in candidates]
        footprints = iter(self._measurer.measure([one for one in kernels if not isinstance(one, Problem)], goal))
        measured = [Footprint(problem=one) if isinstance(one, Problem) else next(footprints) for one in kernels]
        if goal != "code":
            for candidate, found in zip(candidates, measured, strict=True):
                outcome = found.problem.message if found.problem else f"{found.shared} B"
                self._log(candidate, f"{goal}: {outcome}")
        return measured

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
        if self._safety is None:
            return Safety("schedule_only")
        safety = self._safety.check(candidate)
        self._log(candidate, f"safety: {safety.outcome} {safety.reason}")
        return safety

    def objection(self, candidate: Candidate) -> Safety | None:
        objection = self._safety.objection(candidate) if self._safety else None
        if objection:
            self._log(candidate, f"safety: {objection.outcome} {objection.reason}")
        return objection

    def out_of_time(self) -> bool:
        return self._measurer.pool.seconds_spent > self._allowance

    def _log(self, candidate: Candidate, outcome: str) -> None:
        setting = {**self._launch.configs[candidate.base].setting, **dict(candidate.changes)}
        debug.log("search", f"{self._launch.kernel} {setting} {outcome.strip()}")
