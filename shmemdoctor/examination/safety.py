"""Gives the search the real compiler for one launch, and decides whether a candidate is safe.

A candidate is safe if it computes what the author's setting does. The kernel's code is asked first, and then a test.
"""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import replace

from shmemdoctor.analysis.estimate import UnmodelledError, Work
from shmemdoctor.analysis.space import Candidate, Space
from shmemdoctor.analysis.verdicts import DriverRefusal, refusal_of
from shmemdoctor.examination.context import Context
from shmemdoctor.examination.measuring import Measurer
from shmemdoctor.flags import DEFAULT_TIMEOUT
from shmemdoctor.languages.interface import CapturedLaunch, Goal
from shmemdoctor.model import Fix, Footprint, Launch, Problem, Safety
from shmemdoctor.protocol import Plan
from shmemdoctor.store.cache import FootprintCache
from shmemdoctor.system import debug
from shmemdoctor.system.workers import Pool

_SEARCH_SECONDS = 300
_BY_THE_CODE = "is ruled out by the code"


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
        read = self._captured.structure(candidate)
        if read.kind == "impure":
            return replace(read, lead=_BY_THE_CODE)
        for name, _ in candidate.changes:
            if name in self._vetoes:
                return Safety("impure", self._vetoes[name], (name,))
        if read.kind == "unknown" and not all(self._space.knobs[name].declared for name in read.knobs):
            return Safety("unknown", read.reason, lead="is unproven")
        return None

    def check(self, candidate: Candidate) -> Safety:
        read = self._captured.structure(candidate)
        if read.kind == "schedule_only":
            return read
        if read.kind == "unsuitable":
            return replace(read, lead=_BY_THE_CODE)
        if objection := self.objection(candidate):
            return objection
        changed = self._space.tiles_changed(candidate)
        if read.kind == "doubtful" and not changed:  # the interpreter has no warps
            return read
        whole = self._test(Candidate(candidate.base, tuple(changed)) if changed else candidate)
        tests = [whole]
        # A tile is tested alone to find which one is to blame, or where another may be all that crossed a boundary.
        for name, value in changed:
            single = Candidate(candidate.base, ((name, value),))
            if (whole.is_refuted or name in read.knobs) and self._captured.structure(single).kind != "unsuitable":
                tests.append(self._test(single))
                if tests[-1].is_refuted:
                    return Safety("impure", tests[-1].reason, (name,))
        if whole.is_refuted:
            return whole
        unanswered = next((test for test in tests if test.kind != "tested"), None)
        if read.kind == "pure":
            return Safety("pure" if unanswered else "pure_and_tested", read.reason)
        if unanswered:
            reason = f"{read.reason}, and the test gave no answer: {unanswered.reason}"
            return Safety(read.kind, reason, lead="is unproven")
        if read.kind == "doubtful":
            return Safety("doubtful_and_tested", f"{read.reason}; a test on the CPU saw no difference with this launch")
        return Safety("tested", read.reason)

    def _run_test(self, candidate: Candidate) -> Safety:
        # The test counts its own work. This limit only ends a kernel that hangs without touching memory.
        compare = functools.partial(self._captured.compare, candidate, self._cache)
        outcome = self._pool.run_alone(compare, DEFAULT_TIMEOUT)
        return outcome.value or Safety("unknown", f"the CPU interpreter {outcome.last_line}")


class LaunchEvaluator:
    def __init__(
        self,
        captured: CapturedLaunch,
        launch: Launch,
        measurer: Measurer,
        context: Context,
        safety: SafetyCheck | None,
        *,
        unrolls_dots: bool,
    ) -> None:
        """With no `safety`, every candidate passes. That is for finding what the kernel's author could change."""
        self._captured, self._launch, self._measurer, self._safety = captured, launch, measurer, safety
        self._device, plan = context.device, context.plan
        self._unrolls_dots, self._products = unrolls_dots, functools.cache(self._count_products)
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

    def unrolled(self, candidate: Candidate) -> int:
        tiles = tuple(change for change in candidate.changes if change[0] not in self._captured.schedule)
        return self._products(Candidate(candidate.base, tiles)) if self._unrolls_dots else 0

    def _count_products(self, candidate: Candidate) -> int:
        (work,) = self.work([candidate])
        stretches = work.stretches if isinstance(work, Work) else ()
        return sum(one.rows * one.columns * one.depth for stretch in stretches for one in stretch.products)

    def refusal(self, candidate: Candidate, *, as_written: bool = False) -> DriverRefusal | None:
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
        self._log(candidate, f"safety: {safety.kind} {safety.reason}")
        return safety

    def objection(self, candidate: Candidate) -> Safety | None:
        objection = self._safety.objection(candidate) if self._safety else None
        if objection:
            self._log(candidate, f"safety: {objection.kind} {objection.reason}")
        return objection

    def out_of_time(self) -> bool:
        return self._measurer.pool.seconds_spent > self._allowance

    def _log(self, candidate: Candidate, outcome: str) -> None:
        setting = {**self._launch.configs[candidate.base].setting, **dict(candidate.changes)}
        debug.log("search", f"{self._launch.kernel} {setting} {outcome.strip()}")
