"""Decides whether a candidate computes what the author's setting does: from the kernel's code first, then by a test."""

import functools
from collections.abc import Mapping

from shmemdoctor.analysis.search import Safety
from shmemdoctor.analysis.space import Candidate, Space
from shmemdoctor.files.footprint_cache import FootprintCache
from shmemdoctor.isolation.pool import Pool
from shmemdoctor.languages.interface import CapturedLaunch, TestResult
from shmemdoctor.protocol import DEFAULT_TIMEOUT, Plan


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
