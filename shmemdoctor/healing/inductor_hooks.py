"""Brings the overflows of `torch.compile` to the healer, once Inductor has run out of ways of its own.

Inductor's caches are given each kernel before it is loaded, so they hold what they would hold without the healer.
"""

import contextlib
import functools
import math
import re
from typing import Any

import torch
from triton.runtime.autotuner import OutOfResources

from shmemdoctor.healing import blame, static_launcher, unfinished
from shmemdoctor.healing.healer import TIMERS, Healer
from shmemdoctor.healing.room import HEALED_CONFIGS, Oversized, are_enough, most_promising
from shmemdoctor.model.launch import COMPILED
from shmemdoctor.source import sites
from shmemdoctor.system.monkeypatches import Monkeypatches

_TILE = re.compile(r"^\s+(BLOCK_[MNK]\d?) : tl\.constexpr = (\d+)$", re.MULTILINE)


def hook_launchers(patches: Monkeypatches, healer: Healer) -> None:
    autotuner = torch._inductor.runtime.triton_heuristics.CachingAutotuner
    patches.wrap(autotuner, "_precompile_config", _compile_config)
    if hasattr(autotuner, "_make_launchers"):  # from torch 2.7
        patches.wrap(autotuner, "_make_launchers", functools.partial(_make_launchers, healer))
        patches.wrap(autotuner, "_precompile_worker", functools.partial(_compile_configs, healer))
    static_launcher.hook(patches, healer)


def hook_selection(patches: Monkeypatches, healer: Healer) -> None:
    cache = torch._inductor.select_algorithm.AlgorithmSelectorCache
    patches.wrap(cache, "__call__", functools.partial(_select, healer))


def is_timing() -> bool:
    return any(path.endswith(TIMERS) for path in sites.paths())


def _compile_config(compile_one: Any, autotuner: Any, *arguments: Any, **keywords: Any) -> Any:
    """A worker sends its kernel away, and the static launcher has its own error and cache. Both need the binary."""
    config = torch._inductor.config
    is_static = getattr(config, "use_static_cuda_launcher", False)  # from torch 2.8
    if autotuner.heuristic_type.name == "USER_AUTOTUNE":
        is_static = is_static and getattr(config, "static_launch_user_defined_triton_kernels", True)
    is_in_worker = any(frame.f_code.co_name == "_worker_compile_triton" for frame in sites.frames())
    needs_binary = is_in_worker or (is_static and not is_timing())
    with unfinished.finishing() if needs_binary else contextlib.nullcontext():
        return compile_one(autotuner, *arguments, **keywords)


def _compile_configs(healer: Healer, compile_all: Any, autotuner: Any) -> None:
    """Inductor skips a config that ptxas refuses. It fails if none is left, and at any other error of the backend."""
    try:
        compile_all(autotuner)
    except Exception as error:
        is_backends = blame.is_the_backends(error) or "No valid triton configs. PTXASError" in str(error)
        if not (is_backends and _is_wanted(healer, autotuner)):
            raise
        with healer.insisting(COMPILED):
            compile_all(autotuner)


def _make_launchers(healer: Healer, make: Any, autotuner: Any) -> None:
    results = list(autotuner.compile_results)  # Inductor's own retry replaces them
    try:
        make(autotuner)
    except Exception as error:
        is_overflow = "out of resource" in str(error)
        if not (is_overflow and _is_wanted(healer, autotuner) and _heal_some(healer, autotuner, results)):
            raise


def _is_wanted(healer: Healer, autotuner: Any) -> bool:
    if (is_timing() and not healer.thread.insists_as) or _falls_back_to_eager():
        return False
    return healer.wants(autotuner.fn.__name__, "InductorError", COMPILED)


def _falls_back_to_eager() -> bool:
    frames = (frame for frame in sites.frames() if sites.path_of(frame).endswith("_dynamo/convert_frame.py"))
    is_caught = any(type(frame.f_locals.get("self")).__name__ == "ConvertFrame" for frame in frames)
    return is_caught and bool(torch._dynamo.config.suppress_errors)


def _heal_some(healer: Healer, autotuner: Any, results: list[Any]) -> bool:
    """Leaves the autotuner with the launchers of a few healed configs, among which it chooses as ever."""
    from torch._dynamo.device_interface import DeviceGuard  # Dynamo may be half imported when this module is

    healed, assemblies = {}, []
    with (
        DeviceGuard(autotuner.get_device_interface(), autotuner.triton_meta.get("device")),
        healer.insisting(COMPILED),
    ):
        for index in most_promising(list(map(_oversized, results))):
            result = static_launcher.compiled_without(autotuner, results[index].config)
            try:
                healed[result] = result.make_launcher()
            except OutOfResources:
                continue
            assemblies.append(healer.thread.assembly)
            if are_enough(assemblies):
                break
    if healed:
        autotuner.compile_results, autotuner.launchers = list(healed), list(healed.values())
    return bool(healed)


def _oversized(result: Any) -> Oversized:
    need = getattr(result.kernel, "metadata", result.kernel).shared  # the static launcher keeps no metadata
    return Oversized(need, result.config.num_warps, repr(result.config.kwargs))


def _select(
    healer: Healer, select: Any, cache: Any, name: str, choices: list[Any], *others: Any, **keywords: Any
) -> Any:
    """Where none of max-autotune's candidates fits, Inductor times a few healed ones, and goes on with the best."""
    module = torch._inductor.select_algorithm
    try:
        return select(cache, name, choices, *others, **keywords)
    except module.NoValidChoicesError:
        templates = [choice for choice in choices if isinstance(choice, module.TritonTemplateCaller)]
        if not templates[1:] or _falls_back_to_eager() or not healer.wants(name, "InductorError", COMPILED):
            raise
    few = sorted(templates, key=bulk_of_candidate)[:HEALED_CONFIGS]
    given = dict(zip(("input_nodes", "layout", "input_gen_fns"), others, strict=False), **keywords)
    # Its cache of timings remembers that these have failed, so they are timed beside it.
    with healer.insisting(COMPILED), torch._inductor.config.patch(autotune_in_subproc=False):
        timings = cache.make_benchmark_fn(few, given["input_nodes"], given["layout"], given.get("input_gen_fns"))(few)
    return select(cache, name, [min(few, key=timings.get)], *others, **keywords)


def bulk_of_candidate(choice: Any) -> int:
    """Orders max-autotune's candidates by their tiles and stages, since it keeps nothing of those that have failed."""
    with open(choice.bmreq.module_path, encoding="utf-8") as file:
        tiles = set(_TILE.findall(file.read()))
    return math.prod(int(size) for _, size in tiles) * int(choice.bmreq.num_stages)
