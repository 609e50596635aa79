"""Decides, once for each specialization of a kernel, whether a fix is applied to it.

Working out a launch's specialization at every launch would cost more than the launch. So the changed call goes to a
private copy of the JIT function that compiles only what was admitted, and Triton's own cache remembers the decision.
"""

import functools
import uuid
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NoReturn

from shmemdoctor.analysis.verdicts import fits
from shmemdoctor.languages.interface import Measure
from shmemdoctor.languages.triton.compilation import TritonCompilation, healing_of
from shmemdoctor.languages.triton.compiler_shims import Request, arch_of, current_limit
from shmemdoctor.languages.triton.identity import specialization_of
from shmemdoctor.languages.triton.launcher_shims import Call, OtherLaunchError, descend, private_copy
from shmemdoctor.languages.triton.tiles.retiling import Retiling
from shmemdoctor.model import Device, Footprint
from shmemdoctor.store.fixes import Entry

_descend = functools.partial(descend, runs_hook=False)  # the author's hook may change the real tensors


class UndecidedError(Exception):
    """Carries a request out of Triton's launcher, before anything is compiled or cached."""

    def __init__(self, request: Request | None = None) -> None:
        self.request = request


class _Refused:
    """Stands in Triton's cache for every other specialization. Any use of it is a launch that must go the usual way."""

    def __getattr__(self, name: str) -> NoReturn:
        if name == "result" or name.startswith("__"):
            raise AttributeError(name)
        raise OtherLaunchError


REFUSED = _Refused()


def is_guarded(function: Any) -> bool:
    return hasattr(function, "shmemdoctor_admitted")


def guard(request: Request) -> _Refused | None:
    is_admitted = request.function.shmemdoctor_admitted.get(specialization_of(request))
    if is_admitted is None:
        raise UndecidedError(request)
    return None if is_admitted else REFUSED


class Admission:
    def __init__(self, function: Any, entry: Entry, measure: Measure, on_use: Callable[[Entry], object]) -> None:
        self._entry, self._recipe, self._measure, self._on_use = entry, entry.recipe, measure, on_use
        self.function, self._undecided = private_copy(function), private_copy(function)
        self.function.shmemdoctor_admitted, self._undecided.shmemdoctor_admitted = {}, {}
        self.complaints: list[str] = []
        """These are said only if no other entry takes the launch."""
        self.taken: tuple[str, ...] = ()
        """Other entries were found for the launches with these digests, and suit them better."""

    def decide(self, call: Call, base: Any, configs: Sequence[Any]) -> Retiling | None:
        """Returns what the change means for this call, or None if it is refused. The call may use `configs`."""
        recipe, changes = self._recipe, {name: int(value or 0) for name, value in self._recipe.change.items()}
        is_read = recipe.reach != "launch"  # an entry of format 1 was not made from the kernel's code
        retiling = Retiling.of(lambda some: _descend(call, base, some), changes) if is_read else Retiling(())
        changed = self._request(_descend(call, base, changes))
        is_own = specialization_of(changed).startswith(recipe.specialization)
        is_admitted = is_own and arch_of(changed.target) == self._entry.arch
        is_other = not is_own and recipe.reach == "kernel"
        is_needless = is_other and (self._is_taken(call, configs) or not self._fails(call, configs))
        if is_needless or (self._entry.heal_first and self._has_heal(call, base)):
            self.function.shmemdoctor_admitted[specialization_of(changed)] = False
            return None
        if is_other and arch_of(changed.target) == self._entry.arch:
            is_pure = not retiling.objections and retiling.doubts <= set(recipe.tested)
            is_admitted = is_pure and changed.dtypes == recipe.dtypes and self._works(changed)
        self.function.shmemdoctor_admitted[specialization_of(changed)] = is_admitted
        if is_admitted:
            self._on_use(self._entry)
        else:
            self.complaints.append(
                f"{self._entry.change} is not applied to a launch of {recipe.kernel} that its evidence does not reach"
            )
        return retiling if is_admitted else None

    def _request(self, call: Call) -> Request:
        try:
            self._undecided.run(*call.arguments, **{**call.keywords, "warmup": True, "grid": (1,)})
        except UndecidedError as caught:
            if caught.request:
                return caught.request
        raise OtherLaunchError

    def _is_taken(self, call: Call, configs: Sequence[Any]) -> bool:
        written = (self._request(_descend(call, config, {})) for config in configs)
        return bool(self.taken) and any(specialization_of(request).startswith(self.taken) for request in written)

    def _fails(self, call: Call, configs: Sequence[Any]) -> bool:
        """Tells whether the launch as written would fail: with every config, or by crashing the compiler with one."""
        requests = (self._request(_descend(call, config, {})) for config in configs)
        if not self._recipe.crashes:
            return not any(map(self._works, requests))
        footprints = [self._footprint(request) for request in requests]
        is_broken = any(one.problem and one.problem.kind in ("error", "crash") for one in footprints)
        return is_broken or not any(fits(one, self._device()) for one in footprints)

    def _has_heal(self, call: Call, config: Any) -> bool:
        written = self._compilation(self._request(_descend(call, config, {})))
        # An entry of format 1 does not give the limit.
        healing = healing_of(written, replace(self._device(), shared_memory=self._entry.limit or current_limit()), None)
        return healing is not None and self._measure(healing, "binary").heal is not None

    def _compilation(self, request: Request) -> TritonCompilation:
        return TritonCompilation.keyed(request, getattr(request.target, "warp_size", 32), uuid.uuid4().hex)

    def _works(self, request: Request) -> bool:
        return fits(self._footprint(request), self._device())

    def _footprint(self, request: Request) -> Footprint:
        compilation = self._compilation(request)
        footprint = self._measure(compilation, "allocation")
        is_enough = not self._recipe.crashes or not fits(footprint, self._device())
        return footprint if is_enough else self._measure(compilation, "binary")

    def _device(self) -> Device:
        columns = 576 if self._entry.arch == "sm_107" else 512  # as Triton's own check has it
        return Device("", self._entry.arch, self._entry.limit, tensor_memory_columns=columns)
