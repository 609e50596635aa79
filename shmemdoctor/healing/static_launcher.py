"""Hooks the launcher that Inductor has of its own from torch 2.8, which loads a file of Triton's cache.

It never meets Triton's load, with its checks, or Triton's launcher. So both hooks are repeated here.
"""

import contextlib
import copy
import functools
import json
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from shmemdoctor.healing import grids, kernels, rebuilding
from shmemdoctor.healing.healer import Healer
from shmemdoctor.healing.room import WITH_TENSOR_MEMORY, most_registers
from shmemdoctor.model.launch import COMPILED
from shmemdoctor.source import sites
from shmemdoctor.system.monkeypatches import Monkeypatches

if TYPE_CHECKING:
    from shmemdoctor.healing.remembered import Built

_NEVER_LONG = ("Grid1D", "Grid2DWithYZOverflow")


def hook(patches: Monkeypatches, healer: Healer) -> None:
    module = torch._inductor.runtime.triton_heuristics
    if hasattr(module, "StaticTritonCompileResult"):
        patches.wrap(module.StaticTritonCompileResult, "make_launcher", functools.partial(_make_launcher, healer))
    if hasattr(module.CachingAutotuner, "_build_fast_launcher"):
        patches.wrap(module.CachingAutotuner, "_build_fast_launcher", _build_fast_launcher)


def compiled_without(autotuner: Any, config: Any) -> Any:
    """Returns what the autotuner makes of a config for Triton's own launcher."""
    if autotuner.fn.fn is None:  # a worker or a cache gives no function back
        autotuner.fn = autotuner._reload_kernel().fn
    is_static = (
        {"use_static_cuda_launcher": False} if hasattr(torch._inductor.config, "use_static_cuda_launcher") else {}
    )
    with torch._inductor.config.patch(is_static):
        return autotuner._precompile_config(config)


def may_be_long(inductor_meta: dict[str, Any]) -> bool:
    """Tells whether a kernel's grid can be too long. Most cannot, and their launches pay nothing."""
    return inductor_meta.get("grid_type") not in _NEVER_LONG


def _make_launcher(healer: Healer, make: Any, result: Any) -> Any:
    if result.compile_meta.get("device_type") != "cuda":
        return make(result)
    is_covered = healer.policy.covers(COMPILED)
    if is_covered:
        _check_tensor_memory(result)
    launcher = make(result)
    if is_covered:
        _check_registers(result.kernel)
    if may_be_long(result.inductor_meta):
        launcher.folds = grids.Folds("cuda", functools.partial(_folded, healer, result))
        _watch(launcher, launcher.folds)
    return launcher


def _build_fast_launcher(build: Any, autotuner: Any, launcher: Any) -> Any:
    """After the first launch, Inductor copies the launcher with a runner that is written in C."""
    fast = build(autotuner, launcher)
    if fast and hasattr(launcher, "folds"):
        _watch(fast, launcher.folds)
    return fast


def _watch(launcher: Any, folds: grids.Folds) -> None:
    launcher.__globals__["runner"] = folds.around(launcher.__globals__["runner"])


def _check_tensor_memory(result: Any) -> None:
    """Such a kernel would load, and fault on the GPU. With Triton's error, Inductor tries its other ways."""
    if result.compile_meta["cc"] not in WITH_TENSOR_MEMORY:
        return
    if not result.kernel.cubin_path:
        result.reload_cubin_path()
    with contextlib.suppress(OSError, ValueError):  # Inductor's cache may have restored the binary alone
        metadata = json.loads(Path(result.kernel.cubin_path).with_suffix(".json").read_bytes())
        columns, room = metadata.get("tmem_size") or 0, kernels.current_room()
        if columns > room.columns:
            raise kernels.OutOfResources(columns, room.columns, "tensor memory")


def _check_registers(kernel: Any) -> None:
    if kernel.n_regs > most_registers(kernel.num_warps):
        warps = max(fewer for fewer in range(1, kernel.num_warps) if kernel.n_regs <= most_registers(fewer))
        raise kernels.OutOfResources(kernel.num_warps * 32, warps * 32, "threads")


def _folded(healer: Healer, result: Any, grid: tuple[int, ...]) -> grids.Launch | None:
    def compiled() -> Any:
        kind = torch._inductor.runtime.triton_heuristics.CachingAutotuner
        callers = (frame.f_locals.get("self") for frame in sites.frames())
        autotuner = next(caller for caller in callers if issubclass(type(caller), kind))
        return compiled_without(autotuner, result.config).kernel

    load = functools.partial(_loaded_twin, result.kernel)
    launch: grids.Launch | None = rebuilding.folded(healer, result.kernel.name, compiled, grid, load)
    return launch


def _loaded_twin(kernel: Any, built: "Built") -> Any:
    twin = copy.copy(kernel)  # as for pickling, this leaves out what is loaded
    twin.shared, twin.num_warps = built.metadata["shared"], built.metadata["num_warps"]
    twin.cubin_raw = built.binary  # one that serves several GPUs writes its file again from this
    with tempfile.TemporaryDirectory(prefix="shmemdoctor-") as folder:
        twin.cubin_path = str(Path(folder, "folded.cubin"))
        Path(twin.cubin_path).write_bytes(built.binary)
        twin.load_kernel(torch.cuda.current_device())
    return twin.run
