"""Brings Triton's overflows, and its backend's errors, to the healer. A launch pays only for a look at its grid.

Helion's kernels are Triton's by then. It needs a hook of its own only for a list of configs of which none fits.
"""

import copy
import functools
import gc
import math
import sys
import threading
import traceback
from collections.abc import Callable
from typing import Any, NamedTuple

import triton
from triton.compiler import CompiledKernel
from triton.runtime.autotuner import Autotuner

from shmemdoctor.healing import blame, kernels, rebuilding, telling, unfinished
from shmemdoctor.healing.healer import Healer, sparing, tell_started
from shmemdoctor.healing.room import HEALED_CONFIGS, Oversized, are_enough, most_promising
from shmemdoctor.system import debug
from shmemdoctor.system.monkeypatches import Monkeypatches

_IN_THIS_PROCESS = {"autotune_benchmark_subprocess": False, "autotune_precompile": None}


def install(patches: Monkeypatches, healer: Healer) -> None:
    hook_loading(patches, healer)
    _hook_compiling(patches, healer)
    tunings = _Tunings(healer)
    hooks: dict[str, Any] = {
        "prune_configs": tunings.prune,
        "_bench": tunings.bench,
        "check_disk_cache": tunings.recall,
    }
    patches.wrap_with_subclasses(Autotuner, hooks)


def forget_failed_tunings() -> None:
    """An autotuner that has found nothing before healing was on remembers its first config as the winner."""
    # Not isinstance, which would wake lazy modules and proxies.
    for tuner in [found for found in gc.get_objects() if issubclass(type(found), Autotuner)]:
        if _has_no_winner(tuner) and tuner.cache:
            tuner.cache.popitem()  # those timings are of its latest key
            tuner.configs_timings = {}


def hook_loading(patches: Monkeypatches, healer: Healer) -> None:
    load = CompiledKernel._init_handles

    def init_handles(kernel: Any) -> None:
        # Triton calls this at every launch. A kernel may have been loaded, or refused, before healing was on.
        if kernel.module is None or not kernel.is_watched:
            rebuilding.load(healer, kernel, load)

    patches.set(CompiledKernel, "is_watched", False)
    patches.set(CompiledKernel, "_init_handles", init_handles)


def _hook_compiling(patches: Monkeypatches, healer: Healer) -> None:
    def compile_(original: Any, src: Any, target: Any = None, options: Any = None, **others: Any) -> Any:
        as_asked = functools.partial(original, target=target, options=copy.copy(options), **others)
        try:
            return unfinished.compile_unless_refused(as_asked, src)
        except Exception as error:
            if not hasattr(src, "fn") or rebuilding.lacks_dtype(healer, src, error) or not blame.is_the_backends(error):
                raise
            target = target or triton.runtime.driver.active.get_current_target()
            kernel = rebuilding.recompile(healer, src, target, dict(options or {}), error)
            if kernel is None:
                raise
        return kernel

    unfinished.install(patches)
    for home in (triton, triton.compiler, sys.modules["triton.compiler.compiler"]):
        patches.wrap(home, "compile", compile_)


class _Trial(NamedTuple):
    config: Any
    timings: Any
    """This is the very list that the autotuner has been given for the config."""
    need: int | None
    """A config that was skipped for its size needs this much."""


class _Tunings(threading.local):
    """Follows each autotune. If it ends with no config that runs, a few are healed and timed before it chooses."""

    def __init__(self, healer: Healer) -> None:
        self._healer = healer
        self._expected: dict[int, int] = {}
        self._trials: dict[int, list[_Trial]] = {}

    def prune(self, prune: Callable[..., Any], tuner: Any, /, *arguments: Any, **keywords: Any) -> Any:
        configs = prune(tuner, *arguments, **keywords)
        configs = configs if isinstance(configs, list) else list(configs)
        self._expected[id(tuner)], self._trials[id(tuner)] = len(configs), []
        return configs

    def recall(
        self, recall: Callable[..., Any], tuner: Any, /, key: Any, configs: Any, tune: Callable[[], None]
    ) -> Any:
        """A start without the healer may have stored that no config runs. Such an autotune is made again."""
        is_stored = recall(tuner, key, configs, tune)
        is_untimed = self._trials.get(id(tuner)) == []
        if is_untimed and _has_no_winner(tuner) and self._healer.policy.covers(kernels.name_of(_innermost(tuner))):
            tune()
        return is_stored

    def bench(self, bench: Callable[..., Any], tuner: Any, /, *arguments: Any, config: Any, **keywords: Any) -> Any:
        def time(config: Any) -> Any:
            return bench(tuner, *arguments, config=config, **keywords)

        thread = self._healer.thread
        if thread.is_choosing or thread.insists_as:  # a subclass calls its parent
            return time(config)
        thread.is_choosing, thread.skipped = True, None
        try:
            timings = time(config)
        finally:
            thread.is_choosing = False
        trials = self._trials.get(id(tuner), [])
        trials.append(_Trial(config, timings, thread.skipped))
        if len(trials) == self._expected.get(id(tuner)):
            del self._trials[id(tuner)], self._expected[id(tuner)]
            if all(_has_failed(trial.timings) for trial in trials):
                self._heal_some(tuner, trials, time)
        return timings

    def _heal_some(self, tuner: Any, trials: list[_Trial], time: Callable[[Any], Any]) -> None:
        """The autotuner compares the lists of timings only after its last config, so they can still be filled in."""
        name = kernels.name_of(_innermost(tuner))
        oversized = [trial for trial in trials if trial.need is not None]
        if not (oversized and self._healer.wants(name, "OutOfResources")):
            return
        configs = [Oversized(one.need or 0, one.config.num_warps, repr(one.config.kwargs)) for one in oversized]
        debug.log("search", f"no config of {name} works, so some are healed")
        running = []
        for index in most_promising(configs):
            trial = oversized[index]
            with self._healer.insisting(name):
                trial.timings[:] = time(trial.config)
            if not _has_failed(trial.timings):
                running.append(self._healer.thread.assembly)
            if are_enough(running):
                return


def _has_failed(timings: Any) -> bool:
    return isinstance(timings, list) and all(timing == math.inf for timing in timings)


def _has_no_winner(tuner: Any) -> bool:
    timings = getattr(tuner, "configs_timings", {})
    return bool(timings) and all(map(_has_failed, timings.values()))


def _innermost(tuner: Any) -> Any:
    """Returns the layer whose `fn` is the author's own function."""
    while hasattr(tuner.fn, "fn"):
        tuner = tuner.fn
    return tuner


def hook_helion(patches: Monkeypatches, healer: Healer) -> None:
    bound_kernel = getattr(sys.modules.get("helion.runtime.kernel"), "BoundKernel", None)
    if hasattr(bound_kernel, "autotune"):
        patches.wrap(bound_kernel, "autotune", functools.partial(_autotune, healer))


def _autotune(healer: Healer, autotune: Any, bound: Any, arguments: Any, **options: Any) -> Any:
    try:
        return autotune(bound, arguments, **options)
    except Exception as error:
        search = _finite_search_in(error)
        if search is None or blame.is_the_programs(error) or not healer.wants(bound.kernel.name, type(error).__name__):
            raise
        config = _best_healed(healer, bound, search)
        if config is None:
            raise
    bound.set_config(config)
    return config


def _finite_search_in(error: Exception) -> Any:
    kind = getattr(sys.modules.get("helion.autotuner.finite_search"), "FiniteSearch", ())
    owners = (frame.f_locals.get("self") for frame, _ in traceback.walk_tb(error.__traceback__))
    return next((owner for owner in owners if isinstance(owner, kind) and hasattr(owner, "configs")), None)


def _best_healed(healer: Healer, bound: Any, failed: Any) -> Any:
    """Helion's search runs again on the smallest configs, and still checks each one's result. It may find none."""
    few = sorted(failed.configs, key=lambda config: math.prod(config.get("block_sizes", ())))[:HEALED_CONFIGS]
    tell_started(bound.kernel.name, "has no config that works")
    with Monkeypatches() as patches, healer.insisting(bound.kernel.name), telling.afterwards():
        for name, value in _IN_THIS_PROCESS.items():
            if hasattr(bound.settings, name):
                patches.callback(setattr, bound.settings, name, getattr(bound.settings, name))
                setattr(bound.settings, name, value)
        with sparing(bound.kernel.name):
            return sys.modules["helion.autotuner.finite_search"].FiniteSearch(bound, failed.args, few).autotune()
    return None
