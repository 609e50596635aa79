"""Gets the footprints of compilations from the cache, or from the compiler in disposable processes."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace

from shmemdoctor.flags import DEFAULT_TIMEOUT
from shmemdoctor.languages.interface import Compilation, Goal
from shmemdoctor.model import Footprint, Problem
from shmemdoctor.protocol import Channel, Compiled, Plan
from shmemdoctor.store.cache import FootprintCache
from shmemdoctor.system.workers import Outcome, Pool

_COMPILE_SECONDS = 120
_FAMILY_SECONDS = 20


class NotCachedError(Exception):
    pass


class Measurer:
    may_compile = True

    def __init__(self, plan: Plan, channel: Channel | None, heartbeat: Callable[[], object] = lambda: None) -> None:
        self._plan, self._channel = plan, channel
        self._cache = FootprintCache(plan.cache, plan.folder)
        self.pool = Pool(plan.folder, plan.jobs, heartbeat)

    @property
    def is_patient(self) -> bool:
        """Tells whether the user gives a compile more time than usual."""
        return DEFAULT_TIMEOUT != self._plan.options.timeout > _COMPILE_SECONDS

    def measure_one(self, kernel: Compilation, goal: Goal) -> Footprint:
        return self.measure([kernel], goal)[0]

    def measure(self, kernels: Sequence[Compilation], goal: Goal) -> list[Footprint]:
        goal = next((kernel.only_goal for kernel in kernels if kernel.only_goal), goal)
        known = {kernel.key: found for kernel in kernels if (found := self._cache.get(_entry(kernel, goal)))}
        missing = list({kernel.key: kernel for kernel in kernels if kernel.key not in known}.values())
        if missing and not self.may_compile:
            raise NotCachedError
        if goal == "allocation" and len(missing) > self._plan.jobs:
            known |= self._allocate_families(missing)
            missing = [kernel for kernel in missing if kernel.key not in known]
        if missing:
            timeout = self._plan.options.timeout
            seconds = _COMPILE_SECONDS * missing[0].slowness if timeout == DEFAULT_TIMEOUT else timeout
            works = [functools.partial(Measurer._compile, self, kernel, goal) for kernel in missing]
            copied = _packed(missing)
            outcomes = self.pool.map(works, seconds, lambda found: not found.problem, copied)
            for kernel, outcome in zip(missing, outcomes, strict=True):
                known[kernel.key] = self._conclude(kernel, goal, outcome)
        return [known[kernel.key] for kernel in kernels]

    def _allocate_families(self, kernels: Sequence[Compilation]) -> dict[str, Footprint]:
        """Returns what has gone well and quickly. Any other kernel is then compiled alone, and gets its own blame."""
        by_family: dict[str, list[Compilation]] = {}
        for kernel in kernels:
            by_family.setdefault(kernel.family, []).append(kernel)
        if len(by_family) < self._plan.jobs:  # a family takes one core
            return {}
        families = sorted((family for family in by_family.values() if family[1:]), key=len, reverse=True)
        members = [kernel for family in families for kernel in family]
        works = [functools.partial(Measurer._compile_family, self, family) for family in families]
        seconds = min(_FAMILY_SECONDS, self._plan.options.timeout)
        self.pool.map(works, seconds, bool, _packed(members))
        return {kernel.key: found for kernel in members if (found := self._cache.get(_entry(kernel, "allocation")))}

    def _compile_family(self, family: list[Compilation]) -> bool:
        def keep(kernel: Compilation, footprint: Footprint) -> None:
            self._cache.put(_entry(kernel, "allocation"), footprint)
            if self._channel:
                self._channel.send(Compiled())

        with self._cache.claim(_entry(family[0], "allocation")):
            missing = [kernel for kernel in family if not self._cache.get(_entry(kernel, "allocation"))]
            return not missing or missing[0].allocate_family(missing, self._plan.folder, keep)

    def _compile(self, kernel: Compilation, goal: Goal) -> Footprint:
        entry = _entry(kernel, goal)
        with self._cache.claim(entry):
            found: Footprint | None = self._cache.get(entry)
            if found and not found.problem:
                return found
            if self._channel:
                self._channel.send(Compiled())
            footprint = kernel.measure(goal, self._plan.folder)
            if footprint.shared is not None or footprint.code or footprint.unhealed:
                self._cache.put(entry, footprint)
            return footprint

    def _conclude(self, kernel: Compilation, goal: Goal, outcome: Outcome[Footprint]) -> Footprint:
        if outcome.end != "returned":
            footprint = Footprint(problem=Problem(outcome.end, f"the compiler {outcome.detail}"))
        else:
            footprint = outcome.value or Footprint()
        if footprint.problem:
            problem = kernel.explain(footprint.problem, outcome.output)
            footprint = replace(footprint, problem=problem)
            if problem.is_final:
                self._cache.put(_entry(kernel, goal), footprint)
        elif footprint.shared is None and goal == "allocation" and not kernel.only_goal:
            return self.measure_one(kernel, "binary")  # this compiler keeps the figure somewhere else
        return footprint


def _packed(kernels: Sequence[Compilation]) -> list[object]:
    """With the methods sent by name, a worker that has done one kind of work can take the other."""
    return [Measurer._compile, Measurer._compile_family, *(part for kernel in kernels for part in kernel.pack())]


def _entry(kernel: Compilation, goal: Goal) -> str:
    return f"{kernel.key}-{goal}"
