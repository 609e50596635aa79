"""Loads and launches Triton's kernels on the local GPU, with Triton's own checks against the driver's limits."""

import copy
import functools
import os
from collections.abc import Callable
from typing import Any

import triton
from triton.runtime.autotuner import OutOfResources

from shmemdoctor.analysis.space import Candidate
from shmemdoctor.files.fixes import COMPILED
from shmemdoctor.healing.healer import Healer
from shmemdoctor.healing.policy import Policy
from shmemdoctor.healing.triton_hooks import hook_loading
from shmemdoctor.hooks.monkeypatches import Monkeypatches
from shmemdoctor.languages.interface import CaptureOptions
from shmemdoctor.languages.triton.compat.compiler import caches
from shmemdoctor.languages.triton.compat.launcher import loading, tuning
from shmemdoctor.languages.triton.compilation import TritonCompilation
from shmemdoctor.languages.triton.fixes.edits import sizes_of
from shmemdoctor.languages.triton.launch import TritonLaunch
from shmemdoctor.languages.triton.structure.grids import GridError
from shmemdoctor.model import Fix, Observation

HEALER = Healer(Policy(named={COMPILED}), remembers=False)
"""This is `run`'s own healer. It heals Inductor's kernels as they load, and others when it is told to."""


class TritonLoader:
    def __init__(self, options: CaptureOptions) -> None:
        self._options, self._folder = options, os.path.join(options.folder, "triton")
        self._built: dict[str, Any] = {}
        self._loadable: dict[str, Any] = {}

    def install(self, patches: Monkeypatches) -> "TritonLoader":
        caches.use_folder(self._folder)
        loading.aim_driver(patches, self._options.device)
        if self._options.host and self._options.host.arch != self._options.device.arch:
            loading.load_all_from_ptx(patches)
        HEALER.policy.prefer = self._options.prefer
        hook_loading(patches, HEALER)
        return self

    def build(self, compilation: TritonCompilation) -> Any:
        if compilation.key not in self._built:
            caches.use_folder(self._folder)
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
            call = launch.changed_call(candidate) if recipe else launch.call(candidate) if replays else bound.call
        except GridError:
            return None
        if call is None:
            return None
        if intercepted.tuner and bound.config:
            intercepted.tuner.best_config = tuning.changed_config(bound.config, dict(candidate.changes))
        return functools.partial(loading.launch, self.loadable(launch.kernel(candidate)), call)

    def milliseconds(self, launcher: Callable[[], None]) -> float:
        return float(triton.testing.do_bench(launcher, warmup=5, rep=20, return_mode="median"))
