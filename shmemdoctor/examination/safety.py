"""Decides whether a candidate computes what the author's setting does, from its structure and from a test."""

import functools

from shmemdoctor.analysis.search import Safety
from shmemdoctor.analysis.space import Candidate, Space
from shmemdoctor.isolation.pool import Pool
from shmemdoctor.languages.interface import CapturedLaunch
from shmemdoctor.protocol import Plan

_SECONDS_PER_RUN = 30
_SECONDS_PER_LAUNCH = 180
_RUNS_PER_PROOF = 7  # the original on two kinds of data, the candidate, and one for each axis of the grid, with room


class SafetyCheck:
    def __init__(self, captured: CapturedLaunch, space: Space, pool: Pool, plan: Plan, site: str) -> None:
        self._captured, self._space, self._pool, self._plan, self._site = captured, space, pool, plan, site

    def check(self, candidate: Candidate) -> Safety:
        facts = self._captured.structure(candidate)
        if facts.schedule_only:
            return Safety("schedule_only")
        tiles = [name for name, _ in self._space.tiles_changed(candidate)]
        unfollowed = [name for name in tiles if name in facts.unfollowed]
        safety = self._run(candidate, unfollowed)
        if safety.outcome == "different":
            return safety
        if unfollowed and not (facts.is_persistent and safety.outcome == "same"):
            # Even if these sizes are so small that the old grid still covers them.
            return Safety("different", f"is not safe: {_fixed_grid(unfollowed[0], self._site)}", fixed_grid=True)
        lucky = [name for name in tiles if name in facts.uncovered and not self._space.knobs[name].declared]
        if safety.outcome == "same" and lucky:
            reason = f"no loop or grid follows {lucky[0]}, so it gives the same output only for sizes as small as these"
            return Safety("unknown", f"is unproven: {reason}")
        return safety

    def _run(self, candidate: Candidate, unfollowed: list[str]) -> Safety:
        plan = self._plan
        if self._pool.seconds_spent > min(_SECONDS_PER_LAUNCH, plan.timeout):
            return Safety("unknown", "is unproven: the time for the CPU interpreter is used up")
        seconds = min(_SECONDS_PER_RUN, plan.timeout)
        regrid = None
        if len(unfollowed) == 1:
            name = unfollowed[0]
            factor = int(self._space.bases[candidate.base][name] or 0) // dict(candidate.changes)[name]
            regrid = factor, f"changes the result: {_fixed_grid(name, self._site)}"
        experiment = functools.partial(self._captured.compare, candidate, plan.folder, seconds, regrid)
        outcome = self._pool.run_alone(experiment, seconds * _RUNS_PER_PROOF)
        return outcome.value or Safety("unknown", f"is unproven: the CPU interpreter {outcome.detail.splitlines()[-1]}")


def _fixed_grid(name: str, site: str) -> str:
    return f"the grid at {site} is fixed and does not follow {name}, so {name} cannot be changed at the launch alone"
