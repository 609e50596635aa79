"""Lists the private API of CuTe DSL that is hooked, and finds out whether the installed release has it."""

import inspect
import pkgutil
import sys
from typing import Any

from shmemdoctor.source.sites import Sites, user_frame

KNOWN_TO_WORK = ("4.9.0", "4.9.1", "4.8.1", "4.7.1")  # CI tests the first
DSL = "cutlass.base_dsl.dsl:BaseDSL"
LAUNCHER = "cutlass.cutlass_dsl.cutlass:KernelLauncher"
TENSOR = "cutlass.cute.runtime:_Tensor"
TENSOR_HOOK = f"{TENSOR}.__init__"
PREBUILT = "cutlass.base_dsl.export.external_binary_module:ExternalBinaryModule"
# Each hook, with the parameters that are read or changed.
_HOOKS = {
    f"{DSL}.generate_mlir": {"funcBody", "args", "kwonlyargs", "compile_only"},
    f"{DSL}.compile_and_cache": {"module", "pipeline", "module_hash", "no_cache", "no_jit_engine"},
    f"{DSL}.preprocess_pipeline": {"pipeline", "arch"},
    f"{DSL}._get_pipeline": {"pipeline"},
    f"{DSL}.get_module_hash": {"module", "function_name"},
    "cutlass.base_dsl.compiler:Compiler.compile": {"module", "pipeline"},
    f"{DSL}.LaunchConfig.__post_init__": set(),
    f"{LAUNCHER}.launch": set(),
    TENSOR_HOOK: {"tensor"},
    PREBUILT: set(),
}


def version() -> str:
    return str(getattr(sys.modules.get("cutlass"), "__version__", "of an unknown version"))


def find(name: str) -> Any:
    """Returns None if this release has no such thing."""
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError):
        return None


def has(name: str) -> bool:
    hook = find(name)
    return hook is not None and _HOOKS[name] <= inspect.signature(hook).parameters.keys()


def moved_hook() -> str | None:
    return next((name.partition(":")[2] for name in _HOOKS if not has(name)), None)


def name_of(function: Any) -> str:
    """Libraries have many methods that are named `kernel` or `__call__`."""
    return str(function.__qualname__.rpartition("<locals>.")[2])


def target_of(dsl: Any) -> str:
    return str(dsl.compile_options.gpu_arch or dsl.envar.arch)


def users_line(sites: Sites) -> str:
    return sites.of(user_frame("cutlass"))
