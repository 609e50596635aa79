"""Lists the private parts of Inductor that are used, and probes for them."""

import contextlib
import functools
import importlib
import pkgutil
import re
import sys
from typing import Any

import torch

from shmemdoctor.tensors.torch_internals import obstacle_to

VERSION = str(torch.__version__).partition("+")[0]
_OVERFLOW = re.compile(r"No valid triton configs|out of resource: [\w ]+?,? Required: \d+,? Hardware limit: ?\d+")
_AUTOTUNER = "torch._inductor.runtime.triton_heuristics:CachingAutotuner"
_HOOKS = (
    f"{_AUTOTUNER}.precompile",
    f"{_AUTOTUNER}.run",
    f"{_AUTOTUNER}._dynamic_scale_rblock",
    "torch._guards:CompileContext.current_compile_id",
    "torch._inductor.codecache:PyCodeCache.load",
    "torch._inductor.codecache:PyCodeCache.load_by_key_path",
    "torch._inductor.codegen.simd:SIMDScheduling.codegen_template",
    "torch._inductor.codegen.triton:TritonScheduling.define_kernel",
    "torch._inductor.codegen.wrapper:PythonWrapperCodegen.define_user_defined_triton_kernel",
    "torch._inductor.compile_fx:compile_fx",
    "torch._inductor.compile_fx:_compile_fx_inner",
    "torch._inductor.compile_fx:fx_codegen_and_compile",
    "torch._inductor.lowering:lowerings",
    "torch._inductor.runtime.triton_helpers:set_driver_to_gpu",
    "torch._inductor.scheduler:Scheduler.generate_kernel_code_from_nodes",
    "torch._inductor.scheduler:Scheduler.speedup_by_combo_kernel",
    "torch._inductor.select_algorithm:AlgorithmSelectorCache.__call__",
    "torch._inductor.select_algorithm:NoValidChoicesError",
    "torch._inductor.select_algorithm:TritonTemplateCaller",
    "torch._inductor.virtualized:V",
)
_IMPORTED_ON_THE_WAY = (
    "torch._dynamo",
    "torch._inductor.compile_fx",
    "torch._inductor.choices",
    "torch._inductor.codegen.cuda_combined_scheduling",
    "torch._inductor.fx_passes.pad_mm",
    "torch.distributed.tensor.experimental",
    "torch.export._trace",
    "sympy.tensor.tensor",
)


@functools.cache
def obstacle() -> str | None:
    """Returns why this torch's Inductor cannot be hooked, if it cannot. This imports Inductor."""
    return obstacle_to(_HOOKS)


def import_ahead() -> None:
    """Imports what the first compilation would, as far as this torch has it."""
    for name in _IMPORTED_ON_THE_WAY:
        with contextlib.suppress(ModuleNotFoundError):
            importlib.import_module(name)
    obstacle()


def known(settings: dict[str, Any]) -> dict[str, Any]:
    """Leaves out the settings that this Inductor does not have."""
    return {name: value for name, value in settings.items() if name in torch._inductor.config._config}


def setting(name: str) -> Any:
    """Returns the value of one of Inductor's settings, or None if this release lacks it."""
    return getattr(torch._inductor.config, name) if known({name: None}) else None


def graph() -> Any:
    """Returns the graph that is being lowered, or None."""
    found = torch._inductor.virtualized.V.graph
    return found if hasattr(found, "operations") else None


@functools.cache
def names_in_run() -> tuple[str, ...]:
    names: tuple[str, ...] = pkgutil.resolve_name(f"{_AUTOTUNER}.run").__code__.co_names
    return names


def sets_allocator() -> bool:
    """Tells whether this torch gives Triton an allocator of scratch memory before it launches a kernel."""
    return "set_allocator" in names_in_run() and hasattr(sys.modules["triton"], "set_allocator")


def leave_allocator(*, is_first_run: bool) -> None:
    """Torch never takes its allocator back. Where it has a fast way for a kernel's later runs, those set none."""
    if sets_allocator() and (is_first_run or "_cached_launcher" not in names_in_run()):
        sys.modules["triton"].set_allocator(lambda size, *_: torch.empty(size, dtype=torch.int8, device="cuda"))


def is_overflow(error: BaseException) -> bool:
    return _OVERFLOW.search(str(error)) is not None
