"""Brings TileLang's overflows to the healer, in the user's own process.

A kernel that the program holds stays as it was written, and so does what TileLang's caches keep of it. Only its calls
go to the healed one.
"""

import functools
import re
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

from shmemdoctor.healing import remembered, telling
from shmemdoctor.healing.healer import Healer, sparing, tell_started
from shmemdoctor.healing.room import HEALED_CONFIGS, Room, UnhealableError
from shmemdoctor.languages.common import assigned
from shmemdoctor.languages.interface import Compilation, Goal
from shmemdoctor.languages.tilelang import building, factories, internals
from shmemdoctor.languages.tilelang.building import Written
from shmemdoctor.languages.tilelang.compilation import TileLangCompilation, written_bytes
from shmemdoctor.model import Footprint
from shmemdoctor.source import sites
from shmemdoctor.store.cache import FootprintCache, cache_folder
from shmemdoctor.system.monkeypatches import Monkeypatches

_KERNEL = re.compile(r"__global__ void (?:__launch_bounds__\(.*?\) )?(\w+)\(")


def launcher_of(healed: Any) -> Callable[..., Any]:
    """Returns what launches a healed kernel with the keywords that any backend takes."""
    own: Callable[..., Any] = healed.adapter.func

    def launch(*arguments: Any, stream: int | None = None, skip_tensor_validation: bool = False) -> Any:
        if stream in (None, -1):
            return own(*arguments)
        with torch.cuda.stream(torch.cuda.ExternalStream(stream) if stream else torch.cuda.default_stream()):
            return own(*arguments)

    return launch if healed.execution_backend == "tvm_ffi" else own


def install(patches: Monkeypatches, healer: Healer) -> None:
    if internals.has_hooks():
        hooks, tilelang = _Hooks(healer), internals.package()
        factories.follow()
        patches.wrap(tilelang.JITKernel, "__call__", hooks.guard_first)
        patches.wrap(tilelang.JITKernel, "get_profiler", hooks.guard_first)
        patches.wrap(sys.modules["tilelang.jit"], "cached", hooks.build)
        patches.wrap(tilelang.autotuner.AutoTuner, "run", hooks.tune)


@dataclass
class _Hooks:
    healer: Healer
    _healed: dict[str, Any] = field(default_factory=dict)
    """This has the kernel that stands for each function, or None where there is no heal."""
    _skipped: dict[str, tuple[int, Written]] | None = None
    """While an autotuner runs, this has the kernels that it has skipped, each with its need."""

    def guard_first(self, use: Any, kernel: Any, /, *arguments: Any, **keywords: Any) -> Any:
        if "_shmemdoctor_guarded" not in vars(kernel):
            guard = _Guard(self, kernel)
            if kernel.torch_function is kernel.adapter.func:  # the program may have put its own there
                kernel.torch_function = guard
            kernel.adapter.func, kernel._shmemdoctor_guarded = guard, True
        return use(kernel, *arguments, **keywords)

    def build(self, build: Any, /, func: Any, **options: Any) -> Any:
        """The `cython` backend asks the driver for the memory as a kernel is built."""
        try:
            return build(func=func, **options)
        except Exception as error:
            need = internals.need_in(error)
            healed = self.heal(Written.of_call(func, options, error), need, type(error).__name__) if need else None
            if healed is None:
                raise
        healed.torch_function, healed._shmemdoctor_guarded = launcher_of(healed), True
        return healed

    def tune(self, run: Any, tuner: Any, /, *arguments: Any, **keywords: Any) -> Any:
        """If no config works, the smallest are healed. The autotuner then runs again, and checks them as ever."""
        skipped: dict[str, tuple[int, Written]] = {}
        with assigned(self, _skipped=skipped):
            try:
                return run(tuner, *arguments, **keywords)
            except RuntimeError as error:
                few = sorted(skipped.values(), key=lambda pair: (pair[0], pair[1].compilation.key))[:HEALED_CONFIGS]
                has_none = str(error) == internals.NO_CONFIG or internals.need_in(error)
                if not (has_none and few and self._wants(few[0][1], "RuntimeError")):
                    raise
                healed = [self._heal_now(written, need) for need, written in few]
                if not any(healed):
                    raise
            return run(tuner, *arguments, **keywords)

    def heal(self, written: Written, need: int, error_name: str) -> Any:
        """Returns the kernel to use in place of one that needs too much, or None."""
        with sparing(written.name):
            key = written.compilation.key
            if self._skipped is not None and any("tilelang/autotuner/" in path for path in sites.paths()):
                self._skipped[key] = need, written
                return self._healed.get(key)
            if self._wants(written, error_name):
                return self._heal_now(written, need)
        return None

    def _wants(self, written: Written, error_name: str) -> bool:
        return self.healer.wants(written.name, error_name, self._policy_name(written))

    def _policy_name(self, written: Written) -> str:
        """The user may have named the kernel's factory."""
        policy = self.healer.policy
        return written.factory if written.factory and written.factory in policy.named | policy.always else written.name

    def _heal_now(self, written: Written, need: int) -> Any:
        key = written.compilation.key
        with self.healer.lock, sparing(written.name):
            if key not in self._healed:
                self._healed[key], room = None, current_room()
                tell_started(written.name, telling.overflow(need, room.limit))
                try:
                    self._healed[key] = self._built(written, room)
                except UnhealableError as error:
                    telling.gave_up(written.name, str(error))
        return self._healed.get(key)

    def _built(self, written: Written, room: Room) -> Any:
        """TileLang's own cache keeps the binary, so only what the heal changes is remembered."""
        compilation, prefer = written.compilation, self.healer.policy.prefer
        key = remembered.key_of(compilation.key, room, prefer == "smallest")
        if known := remembered.recall(key):
            heal, kernel = building.rebuild(
                compilation, known.heal, room, written.compile, swaps=known.heal.swapped > 0
            )
        else:
            heal, kernel = building.build(compilation, room, prefer, _measure, written.compile)
            about = {"name": written.name, "target": {"arch": internals.arch_of(compilation.target)}}
            remembered.remember(key, remembered.Built(heal, about, "", b""))
        self.healer.announce(self._policy_name(written), heal, is_remembered=known is not None)
        return kernel


class _Guard:
    """Stands for the function that launches a kernel, and turns to the healed one when the driver refuses that."""

    def __init__(self, hooks: _Hooks, kernel: Any) -> None:
        self._hooks, self._kernel, self._launch = hooks, kernel, kernel.adapter.func
        self._is_new = True

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        if self._is_new:
            _untraced(self._heal_beforehand)()
        try:
            return self._launch(*arguments, **keywords)
        except Exception as error:
            need = internals.need_in(error)
            if not need or self._has_several or not _untraced(self._heals)(need, type(error).__name__):
                raise
        return self._launch(*arguments, **keywords)

    @functools.cached_property
    def _has_several(self) -> bool:
        return len(set(_KERNEL.findall(self._kernel.get_kernel_source() or ""))) > 1

    def _heal_beforehand(self) -> None:
        """When the driver refuses one of several kernels, the earlier ones have run, and must not run again."""
        need = None
        with sparing(telling.NAMELESS):
            if self._kernel.target.kind.name == "cuda" and self._has_several:
                need = self._excessive_need()
        self._is_new = need is not None and not self._heals(need, "InternalError")  # until now, other threads wait too

    def _excessive_need(self) -> int | None:
        function, limit = self._kernel.prim_func, current_room().limit
        # The compiler adds buffers of its own, but not as much again.
        if 2 * written_bytes(function) * building.depth_of(function) <= limit:
            return None
        with self._hooks.healer.lock:  # two threads would undo each other's hooks in the compiler
            need = _measure(TileLangCompilation.of_kernel(self._kernel), "allocation").shared
        return need if need and need > limit else None

    def _heals(self, need: int, error_name: str) -> bool:
        healed = self._hooks.heal(Written.of(self._kernel), need, error_name)
        if healed is not None:
            self._launch = launcher_of(healed)
        return healed is not None


def _untraced(function: Callable[..., Any]) -> Any:
    """Below `torch.compile`, Dynamo would compile each function of the healer and of TileLang. It is slow to import."""
    return torch.compiler.disable(function) if "torch._dynamo.eval_frame" in sys.modules else function


def _measure(compilation: Compilation, goal: Goal) -> Footprint:
    """Lowering needs no nvcc, and the cache spares the next start even that."""
    cache = FootprintCache(str(cache_folder()), str(cache_folder()))
    key = f"{compilation.key}-{goal}"
    footprint: Footprint | None = cache.get(key)
    if footprint is None:
        footprint = compilation.measure(goal, "")
        if not footprint.problem:
            cache.put(key, footprint)
    return footprint


def current_room() -> Room:
    gpu = torch.cuda.get_device_properties(torch.cuda.current_device())
    return Room.of(gpu.major * 10 + gpu.minor, gpu.shared_memory_per_block_optin, gpu.multi_processor_count)
