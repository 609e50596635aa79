"""Footprints for compile requests: from the cache, or from the compiler in disposable processes."""

import functools
import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from shmemdoctor._version import __version__
from shmemdoctor.examination.context import Context
from shmemdoctor.files.footprint_cache import FootprintCache
from shmemdoctor.isolation.pool import Pool
from shmemdoctor.isolation.worker import Outcome
from shmemdoctor.languages.triton.compat.compiler import caches, diagnostics
from shmemdoctor.languages.triton.compat.requests import Request
from shmemdoctor.languages.triton.compilation import Goal, compile_here
from shmemdoctor.languages.triton.source.identity import describe_value, identity_of
from shmemdoctor.model import Footprint, Problem
from shmemdoctor.protocol import DEFAULT_TIMEOUT, Compiled

_COMPILE_SECONDS = 120


@dataclass(frozen=True)
class TritonCompilation:
    """A request, with a digest of all that its footprint depends on."""

    request: Request
    key: str

    @classmethod
    def of(cls, request: Request, context: Context) -> "TritonCompilation":
        source = identity_of(request.function, request.constants.values())
        # What no digest can capture is shared with no other run.
        private = (
            f"{context.plan.folder} {context.channel.task}" if source.volatile or caches.has_custom_pipeline() else ""
        )
        parts = (
            __version__,
            context.build,
            caches.compiler_environment(),
            str(request.target),
            source.digest,
            source.positions,
            request.argument_types,
            describe_value(request.constants),
            describe_value(request.options),
            private,
        )
        return cls(request, hashlib.sha256("\n".join(parts).encode(errors="replace")).hexdigest())


class NotCachedError(Exception):
    pass


class Measurer:
    may_compile = True

    def __init__(self, context: Context, heartbeat: Callable[[], object] = lambda: None) -> None:
        self._context = context
        self._store = FootprintCache(context.plan.cache, context.plan.folder)
        self.pool = Pool(context.plan.folder, context.plan.jobs, heartbeat, _is_copied)

    def measure_one(self, kernel: TritonCompilation, goal: Goal) -> Footprint:
        return self.measure([kernel], goal)[0]

    def measure(self, kernels: Sequence[TritonCompilation], goal: Goal) -> list[Footprint]:
        known = {kernel.key: found for kernel in kernels if (found := self._store.get(_entry(kernel, goal)))}
        missing = list({kernel.key: kernel for kernel in kernels if kernel.key not in known}.values())
        if missing and not self.may_compile:
            raise NotCachedError
        if missing:
            # Triton's own hash of the source, computed once here instead of once in every child.
            getattr(missing[0].request.function, "cache_key", None)
            timeout = self._context.plan.timeout
            seconds = _COMPILE_SECONDS if timeout == DEFAULT_TIMEOUT else timeout
            works = [functools.partial(Measurer._compile, self, kernel, goal) for kernel in missing]
            outcomes = self.pool.map(works, seconds, lambda found: not found.problem)
            for kernel, outcome in zip(missing, outcomes, strict=True):
                known[kernel.key] = self._conclude(kernel, goal, outcome)
        return [known[kernel.key] for kernel in kernels]

    def _compile(self, kernel: TritonCompilation, goal: Goal) -> Footprint:
        entry, context = _entry(kernel, goal), self._context
        with self._store.claim(entry):
            if (found := self._store.get(entry)) and not found.problem:
                return found
            context.channel.send(Compiled())
            footprint = compile_here(kernel.request, goal, context.device.warp_size, context.plan.folder)
            if footprint.shared is not None:
                self._store.put(entry, footprint)
            return footprint

    def _conclude(self, kernel: TritonCompilation, goal: Goal, outcome: Outcome[Footprint]) -> Footprint:
        if outcome.end != "returned":
            footprint = Footprint(problem=Problem(outcome.end, f"the compiler {outcome.detail}"))
        else:
            footprint = outcome.value or Footprint()
        if footprint.problem:
            problem = diagnostics.with_reason(footprint.problem, outcome.output)
            footprint = replace(footprint, problem=problem)
            if problem.is_final:
                self._store.put(_entry(kernel, goal), footprint)
        elif footprint.shared is None and goal == "allocation":
            return self.measure_one(kernel, "binary")  # this Triton keeps the figure somewhere else
        return footprint


def _is_copied(value: object) -> bool:
    return isinstance(value, (TritonCompilation, Request)) or type(value).__name__.endswith("ASTSource")


def _entry(kernel: TritonCompilation, goal: Goal) -> str:
    return f"{kernel.key}-{goal}"
