"""Whether a changed tile computes what the author's does: both run on the CPU interpreter, and are compared."""

import functools

from shmemdoctor.analysis.search import Safety
from shmemdoctor.analysis.space import Candidate, Space
from shmemdoctor.examination.context import Context
from shmemdoctor.isolation.pool import Pool
from shmemdoctor.languages.triton.compat.launcher.layers import grid_follows
from shmemdoctor.languages.triton.interpreter.experiment import Experiment
from shmemdoctor.languages.triton.launch import TritonLaunch
from shmemdoctor.languages.triton.source.identity import describe_value

_SECONDS_PER_RUN = 30
_SECONDS_PER_LAUNCH = 180
_RUNS_PER_PROOF = 7  # the original on two kinds of data, the candidate, and one for each axis of the grid, with room


class SafetyCheck:
    def __init__(self, subject: TritonLaunch, space: Space, pool: Pool, context: Context, site: str) -> None:
        self._subject, self._space, self._pool, self._context, self._site = subject, space, pool, context, site

    def check_safety(self, candidate: Candidate) -> Safety | None:
        subject = self._subject
        if not subject.is_replayable or self._constants(candidate) == self._constants(Candidate(candidate.base)):
            return None
        original = subject.call(Candidate(candidate.base))
        tiles = [name for name, _ in self._space.tiles_changed(candidate)]
        gridded = [name for name in tiles if name in subject.roles.gridded]
        unfollowed = [name for name in gridded if not grid_follows(original, name)]
        proof = self._run(candidate, unfollowed)
        if proof.outcome == "different":
            return proof
        if unfollowed and not (subject.roles.is_persistent and proof.outcome == "same"):
            # Even if these sizes are so small that the old grid still covers them.
            return Safety("different", f"is not safe: {_fixed_grid(unfollowed[0], self._site)}", fixed_grid=True)
        covering = [name for name in tiles if name not in gridded and name not in subject.roles.stepped]
        has_sizes = any(type(value) is int for name, value in original.named.items() if name in self._runtime_names())
        if (
            proof.outcome == "same"
            and has_sizes
            and (found := [n for n in covering if not self._space.knobs[n].declared])
        ):
            reason = f"no loop or grid follows {found[0]}, so it gives the same output only for sizes as small as these"
            return Safety("unknown", f"is unproven: {reason}")
        return proof

    def _run(self, candidate: Candidate, unfollowed: list[str]) -> Safety:
        plan = self._context.plan
        if self._pool.seconds_spent > min(_SECONDS_PER_LAUNCH, plan.timeout):
            return Safety("unknown", "is unproven: the time for the CPU interpreter is used up")
        seconds = min(_SECONDS_PER_RUN, plan.timeout)
        regrid = None
        if len(unfollowed) == 1:
            name = unfollowed[0]
            factor = int(self._space.bases[candidate.base][name] or 0) // dict(candidate.changes)[name]
            regrid = factor, f"changes the result: {_fixed_grid(name, self._site)}"
        experiment = functools.partial(Experiment, self._subject, candidate, plan.folder, seconds, regrid)
        outcome = self._pool.run_alone(lambda: experiment().conclude(), seconds * _RUNS_PER_PROOF)
        return outcome.value or Safety("unknown", f"is unproven: the CPU interpreter {outcome.detail.splitlines()[-1]}")

    def _constants(self, candidate: Candidate) -> str:
        constants = self._subject.kernel(candidate).request.constants
        return describe_value(
            {name: value for name, value in constants.items() if name not in self._subject.roles.depths}
        )

    def _runtime_names(self) -> set[str]:
        function = self._subject.function
        return {name for index, name in enumerate(function.arg_names) if index not in function.constexprs}


def _fixed_grid(name: str, site: str) -> str:
    return f"the grid at {site} is fixed and does not follow {name}, so {name} cannot be changed at the launch alone"
