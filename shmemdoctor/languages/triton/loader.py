"""Loads and launches Triton's kernels on the local GPU, with Triton's own checks against the driver's limits."""

import copy
import functools
import os
from collections.abc import Callable
from typing import Any

import triton
from triton.runtime.autotuner import OutOfResources

from shmemdoctor.analysis.space import Candidate
from shmemdoctor.healing.healer import Healer, Policy
from shmemdoctor.healing.room import REAL_LIMIT
from shmemdoctor.healing.triton_hooks import hook_loading
from shmemdoctor.languages.interface import CaptureOptions
from shmemdoctor.languages.triton import compiler_shims, launcher_shims
from shmemdoctor.languages.triton.compilation import TritonCompilation
from shmemdoctor.languages.triton.compiler_shims import target_of
from shmemdoctor.languages.triton.edits import sizes_of
from shmemdoctor.languages.triton.launch import TritonLaunch
from shmemdoctor.languages.triton.launcher_shims import Call, bound_arguments, grid_of, variable_names
from shmemdoctor.languages.triton.tiles.grids import GridError
from shmemdoctor.model import Device, Fix, Observation
from shmemdoctor.store.fixes import COMPILED
from shmemdoctor.system.monkeypatches import Monkeypatches

HEALER = Healer(Policy(named={COMPILED}), remembers=False)
"""This is `run`'s own healer. It heals Inductor's kernels as they load, and others when it is told to."""


def aim_driver(patches: Monkeypatches, device: Device) -> None:
    """Makes Triton generate code for `device`, and refuse a kernel that passes its limit."""
    driver = triton.runtime.driver.active
    # Fixed even for the card itself: a kernel can ask for the target while a fork compiles it.
    patches.set(driver, "get_current_target", lambda: target_of(device))
    if device.local_index is None:
        real = functools.cache(driver.utils.get_device_properties)

        def properties(_index: int) -> dict[str, Any]:
            return {**real(0), "max_shared_mem": device.shared_memory, REAL_LIMIT: real(0)["max_shared_mem"]}

        patches.set(driver.utils, "get_device_properties", properties)


def load_all_from_ptx(patches: Monkeypatches) -> None:
    """The driver takes PTX where it takes a binary, and compiles it for the card that it has."""

    def load(initialise: Any, compiled: Any) -> None:
        if getattr(compiled, "module", None) is None:
            compiled.kernel = compiled.asm["ptx"].encode()
        initialise(compiled)

    patches.wrap(triton.compiler.CompiledKernel, "_init_handles", load)


def launch_kernel(compiled: Any, call: Call) -> None:
    function, values = call.layer, bound_arguments(call)
    names = values if hasattr(function, "device_caches") else variable_names(function)  # the first from 3.3
    compiled[grid_of(call)](*(values[name] for name in names))


class TritonLoader:
    def __init__(self, options: CaptureOptions) -> None:
        self._options, self._folder = options, os.path.join(options.folder, "triton")
        self._built: dict[str, Any] = {}
        self._loadable: dict[str, Any] = {}

    def install(self, patches: Monkeypatches) -> "TritonLoader":
        compiler_shims.use_folder(self._folder)
        aim_driver(patches, self._options.device)
        if self._options.host and self._options.host.arch != self._options.device.arch:
            load_all_from_ptx(patches)
        HEALER.policy.prefer = self._options.prefer
        hook_loading(patches, HEALER)
        return self

    def build(self, compilation: TritonCompilation) -> Any:
        if compilation.key not in self._built:
            compiler_shims.use_folder(self._folder)
            self._built[compilation.key] = compilation.request.compile()
        return self._built[compilation.key]

    def load(self, compilation: TritonCompilation, *, heals: bool = False) -> tuple[Observation, Exception | None]:
        try:
            compiled = self.loadable(compilation) if heals else self.build(compilation)
            compiled._init_handles()
        except OutOfResources as error:
            return Observation(False, error.required, error.limit, f"OutOfResources: {error}"), error
        return Observation(True, compiled.metadata.shared, self._options.device.shared_memory), None

    def loadable(self, compilation: TritonCompilation) -> Any:
        """Returns the kernel, healed if need be. That is a copy, so that another launch still sees the overflow."""
        if compilation.key not in self._loadable:
            request = compilation.request
            with HEALER.insisting(request.name):
                try:
                    compiled = self.build(compilation)
                except Exception as error:
                    compiled = HEALER.recompile(request.source, request.target, request.options, error)
                    if compiled is None:
                        raise
                compiled = copy.copy(compiled) if compiled.module is None else compiled
                compiled._init_handles()
            self._loadable[compilation.key] = compiled
        return self._loadable[compilation.key]

    def launcher(self, launch: TritonLaunch, candidate: Candidate, fix: Fix | None) -> Callable[[], None] | None:
        intercepted, recipe = launch.intercepted, fix.recipe if fix else None
        bound = intercepted.configs[candidate.base]
        launch.is_replayable = recipe is not None  # the examiner has found that out, which takes a while
        # A config that was not the last to be bound needs its hook run again.
        has_stale_hook = len(intercepted.configs) > 1 and bound.config and bound.config.pre_hook
        replays = intercepted.call and (recipe or not bound.call or has_stale_hook)
        if recipe and recipe.sizes and recipe.sizes != sizes_of(launch.call(Candidate(candidate.base))):
            return None
        try:
            if recipe:
                call: Call | None = launch.changed_call(candidate)
            else:
                call = launch.call(candidate) if replays else bound.call
        except GridError:
            return None
        if call is None:
            return None
        if intercepted.tuner and bound.config:
            intercepted.tuner.best_config = launcher_shims.changed_config(bound.config, dict(candidate.changes))
        return functools.partial(launch_kernel, self.loadable(launch.kernel(candidate)), call)

    def milliseconds(self, launcher: Callable[[], None]) -> float:
        return float(triton.testing.do_bench(launcher, warmup=5, rep=20, return_mode="median"))
