"""Heals a TileLang kernel in the user's own process, by calling its factory again with fewer stages and no more."""

import contextlib
import contextvars
import functools
import inspect
import re
import sys
from collections.abc import Iterator
from typing import Any

import torch

from shmemdoctor.healing import telling
from shmemdoctor.healing.healer import Healer, sparing, tell_started
from shmemdoctor.healing.room import HEALED_CONFIGS, Oversized, most_promising
from shmemdoctor.languages.interface import Compilation, Goal
from shmemdoctor.languages.tilelang import capture, factories, internals
from shmemdoctor.languages.tilelang.factories import FactoryCall, definition_of
from shmemdoctor.languages.tilelang.fixes import current_arch, need_of
from shmemdoctor.languages.tilelang.launch import recipe_for, schedule_of
from shmemdoctor.model import Fix, Footprint, Heal
from shmemdoctor.source import sites
from shmemdoctor.store.cache import FootprintCache, cache_folder
from shmemdoctor.store.fixes import EditEntry
from shmemdoctor.system import debug
from shmemdoctor.system.monkeypatches import Monkeypatches

_KERNEL = re.compile(r"__global__ void (?:__launch_bounds__\(.*?\) )?(\w+)\(")
_TUNING_WORKER = ("tilelang/autotuner/", "concurrent/futures/")
_is_answered = contextvars.ContextVar("is_answered", default=False)


def install(patches: Monkeypatches, healer: Healer) -> None:
    if internals.has_hooks():
        factories.follow()
        patches.wrap(internals.package().JITKernel, "__call__", functools.partial(_call, healer))
        patches.wrap(internals.jit_class(), "compile", functools.partial(_build, healer))
        patches.wrap(sys.modules["tilelang.jit"], "cached", functools.partial(_build, healer))
        patches.wrap(internals.package().autotuner.AutoTuner, "run", functools.partial(_tune, healer))


def _call(healer: Healer, launch: Any, kernel: Any, /, *arguments: Any, **keywords: Any) -> Any:
    try:
        return launch(kernel, *arguments, **keywords)
    except Exception as error:
        call = _to_heal(healer, error, factories.call_of(kernel))
        if call is None:
            raise
        is_healed = False
        with sparing(call.code.co_name):
            is_healed = _heal_kernel(healer, kernel, call)
        if not is_healed:
            raise
    return launch(kernel, *arguments, **keywords)


def _build(healer: Healer, build: Any, /, *arguments: Any, **keywords: Any) -> Any:
    """The `cython` backend asks the driver for the memory as a kernel is built."""
    try:
        with _answering():
            return build(*arguments, **keywords)
    except Exception as error:
        if _is_answered.get() or _is_in_tuning_worker():
            raise
        call = _to_heal(healer, error, factories.call_of(error))
        if call is None:
            raise
        with sparing(call.code.co_name):
            if fix := _fewer_stages(healer, call):
                kernel = call.changed(fix.setting).kernel()
                _announce(healer, call, fix, {})
                return kernel
        raise


@contextlib.contextmanager
def _answering() -> Iterator[None]:
    """A kernel that cannot be built in this block is left to the caller, which knows more."""
    token = _is_answered.set(True)
    try:
        yield
    finally:
        _is_answered.reset(token)


def _is_in_tuning_worker() -> bool:
    paths = [frame.f_code.co_filename for frame in sites.frames()]
    return all(any(place in path for path in paths) for place in _TUNING_WORKER)


def _to_heal(healer: Healer, error: Exception, call: FactoryCall | None) -> FactoryCall | None:
    """Returns the call if this error of its kernel is to be healed, and says so."""
    name = call.code.co_name if call else telling.NAMELESS
    need = internals.need_in(error)
    if need is None or not healer.wants(name, type(error).__name__):
        return None
    tell_started(name, telling.overflow(need, _limit()))
    if call is None:
        telling.gave_up(name, "no factory was found that could make it again")
    return call


def _heal_kernel(healer: Healer, kernel: Any, call: FactoryCall) -> bool:
    """The kernel that the program holds becomes the one with fewer stages."""
    if len(set(_KERNEL.findall(kernel.get_kernel_source()))) > 1:
        telling.gave_up(call.code.co_name, "its function launches several kernels, and some may have run already")
        return False
    fix = _fewer_stages(healer, call)
    if fix is None:
        return False
    vars(kernel).update(vars(call.changed(fix.setting).kernel()))
    _announce(healer, call, fix, {})
    return True


def _tune(healer: Healer, run: Any, tuner: Any, /, *arguments: Any, **keywords: Any) -> Any:
    try:
        with _answering():
            return run(tuner, *arguments, **keywords)
    except RuntimeError as error:
        is_healed = False
        with sparing(getattr(tuner.fn, "__name__", telling.NAMELESS)), _answering():
            is_healed = str(error) == internals.NO_CONFIG and _heal_configs(healer, tuner)
        # Where the caller gives the tuned arguments, the autotuner builds one kernel, which is healed as any other.
        if not (is_healed or internals.need_in(error)):
            raise
    return run(tuner, *arguments, **keywords)


def _heal_configs(healer: Healer, tuner: Any) -> bool:
    """If every config overflows, leaves the autotuner a few with fewer stages, which it checks and times as ever."""
    tried = [(config, _call_for(tuner, config)) for config in capture.configs_of(tuner)]
    calls = [(config, call) for config, call in tried if call]
    needs = [need_of(call, _measure) for _, call in calls]
    if not calls or min(needs) <= _limit():
        return False
    name = calls[0][1].code.co_name
    if not healer.wants(name, "RuntimeError"):
        return False
    tell_started(name, telling.overflow(min(needs), _limit()))
    tiles = [repr({**call.values, **dict.fromkeys(_stages_of(call))}) for _, call in calls]
    oversized = [Oversized(need, 0, own) for need, own in zip(needs, tiles, strict=True)]
    healed: list[tuple[dict[str, Any], Any]] = []
    for config, call in (calls[index] for index in most_promising(oversized)):
        if len(healed) == HEALED_CONFIGS:
            break
        if fix := _fewer_stages(healer, call):
            changed = {key: fix.setting.get(key, value) for key, value in config.items()}
            healed.append((changed, call.changed(fix.setting).kernel()))
            _announce(healer, call, fix, {key: value for key, value in call.values.items() if key in config})

    def kernel_for(**given: Any) -> Any:
        """The autotuner passes a config's values, and may rename its options for the compiler."""
        return next(kernel for config, kernel in healed if {**config, **given}.items() >= config.items())

    if healed:
        tuner.configs, tuner.jit_compile = [config for config, _ in healed], kernel_for
    return bool(healed)


def _call_for(tuner: Any, config: dict[str, Any]) -> FactoryCall | None:
    try:
        return factories.call_of(capture.kernel_of(tuner, config))
    except Exception as error:
        call = factories.call_of(error) if internals.need_in(error) else None
    tuned = inspect.unwrap(getattr(tuner.fn, "orig_func", tuner.fn))
    return call if call and call.code is getattr(tuned, "__code__", None) else None


def _fewer_stages(healer: Healer, call: FactoryCall) -> Fix | None:
    """Returns the most stages that fit, or with `--prefer smallest` the fewest."""
    written = _stages_of(call)
    depths = range(1, max(written.values(), default=0))
    for depth in depths if healer.policy.prefer == "smallest" else reversed(depths):
        lowered = {name: depth for name, stages in written.items() if stages > depth}
        need = need_of(call.changed(lowered), _measure)
        outcome = f"it needs {need} B" if need >= 0 else "it does not compile"
        debug.log("search", f"heal with {depth} stages: {outcome}")
        if 0 <= need <= _limit():
            was = {name: written[name] for name in lowered}
            return Fix({**lowered}, need, "compiled", {**was}, basis="schedule")
    telling.gave_up(call.code.co_name, "no fewer stages fit" if depths else "its factory takes no stages to give up")
    return None


def _stages_of(call: FactoryCall) -> dict[str, int]:
    names = (name for name, kind in schedule_of(definition_of(call.code)).items() if kind == "stages")
    values = {name: call.values.get(name) for name in names}
    return {name: value for name, value in values.items() if type(value) is int}


def _announce(healer: Healer, call: FactoryCall, fix: Fix, config: dict[str, Any]) -> None:
    before, after = (max(int(one or 0) for one in values.values()) for values in (fix.changed_from, fix.setting))
    heal = Heal(fix.shared, after, before)
    telling.healed(call.code.co_name, heal)
    if healer.policy.write_fixes:
        note = telling.summary_of(heal)
        healer.policy.save(
            EditEntry(recipe_for(call, fix, config), current_arch(), internals.version(), note, _limit())
        )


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


def _limit() -> int:
    return int(torch.cuda.get_device_properties(torch.cuda.current_device()).shared_memory_per_block_optin)
