"""Holds what is known of TileLang's insides, which differ between its releases."""

import os
import re
import shutil
import sys
from collections.abc import Callable
from types import CodeType
from typing import Any

from shmemdoctor.system.monkeypatches import lack_in

KNOWN_TO_WORK = "0.1.8, 0.1.12 and 0.1.16"
OVERFLOW = "Failed to set the allowed dynamic shared memory size to"
_NVRTC_OVERFLOW = "Failed to set max dynamic shared memory size to"
NO_CONFIG = "Auto-tuning failed: No configuration successfully compiled and passed benchmarking/validation."
BUILDER = "tilelang.language.eager.builder"
_HOOKS = (
    "tilelang:JITKernel._compile_and_create_adapter",
    "tilelang:autotuner.AutoTuner.run",
    "tilelang:transform.MergeSharedMemoryAllocations",
    "tilelang:transform.LowerDeviceKernelLaunch",
    "tilelang:env.is_cache_enabled",
    "tilelang:contrib.nvcc.find_cuda_path",
    "tilelang:lower",
    "tilelang.jit:JITImpl.compile",
    "tilelang.jit:JITImpl.get_tir",
    "tilelang.jit:cached",
    f"{BUILDER}:mutate",
)


def need_in(error: BaseException) -> int | None:
    """Returns the bytes that the driver has refused, if that is the error."""
    found = re.search(rf"(?:{OVERFLOW}|{_NVRTC_OVERFLOW}) (\d+)", str(error))
    return int(found[1]) if found else None


def package() -> Any:
    return sys.modules["tilelang"]


def version() -> str:
    return str(getattr(package(), "__version__", "of an unknown version"))


def jit_class() -> Any:
    """`tilelang.jit` is the decorator, which hides the module of that name."""
    return getattr(sys.modules.get("tilelang.jit"), "JITImpl", None)


def tir() -> Any:
    tvm = package().tvm
    return getattr(tvm, "tirx", None) or tvm.tir  # as it is called in 0.1.8


def has_hooks() -> bool:
    return lack_in("TileLang", _HOOKS) is None


def written_code(function: Any) -> CodeType | None:
    """Returns the code of the Python function that a TileLang function was traced from."""
    return getattr(getattr(function, "orig_func", None), "__code__", None)


def name_of(function: Any, factory: str | None) -> str:
    """A whole library may give the functions that its factories return one name, which then says nothing."""
    name = str(function.attrs["global_symbol"])
    return factory if factory and name in ("main", "kernel", "func") else name


def has_nvcc() -> bool:
    home = package().env.CUDA_HOME
    return bool(home and shutil.which("nvcc", path=os.path.join(home, "bin")))


def listed(flags: Any) -> list[str]:
    """TileLang takes one flag for the compiler in place of a list."""
    return [flags] if isinstance(flags, str) else list(map(str, flags or ()))


def transformed(function: Any, kind: str, change: Callable[[Any], Any]) -> Any:
    """Returns the function with each node of this kind replaced by what `change` gives, unless that is None."""
    dialect = tir().__name__.rpartition(".")[2]
    return function.with_body(tir().stmt_functor.ir_transform(function.body, None, change, [f"{dialect}.{kind}"]))


def nodes_of(statement: Any) -> list[Any]:
    found: list[Any] = []
    tir().stmt_functor.post_order_visit(statement, found.append)
    return found


def kind_of(node: Any) -> str:
    return type(node).__name__


def operator_of(node: Any) -> str:
    return str(getattr(node.op, "name", "")) if kind_of(node) == "Call" else ""


def target_for(capability: tuple[int, int]) -> Any:
    arch = package().contrib.nvcc.get_target_arch(capability)
    return package().tvm.target.Target({"kind": "cuda", "arch": f"sm_{arch}"})


def find_target(target: Any) -> Any:
    home = sys.modules.get("tilelang.backend.target") or sys.modules["tilelang.utils.target"]  # the second in 0.1.8
    return home.determine_target(target or "auto", return_object=True)


def arch_of(target: Any) -> int:
    return int(re.sub(r"\D", "", str(target.attrs["arch"])))


def dtype_name(dtype: Any) -> str:
    """Spells a dtype as reports do."""
    return re.sub("^float", "fp", str(dtype)).replace("bfloat", "bf")
