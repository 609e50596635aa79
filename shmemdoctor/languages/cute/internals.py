"""Lists the private API of CuTe DSL that is hooked, and finds out whether the installed release has it."""

import inspect
import os
import pkgutil
import sys
from types import FrameType
from typing import Any

from shmemdoctor.source import sites

KNOWN_TO_WORK = ("4.9.0",)
DSL = "cutlass.base_dsl.dsl:BaseDSL"
LAUNCHER = "cutlass.cutlass_dsl.cutlass:KernelLauncher"
TENSOR = "cutlass.cute.runtime:_Tensor"
PREBUILT = "cutlass.runtime:ExternalBinaryModule"
# Each hook, with the parameters that are read or changed.
_HOOKS = {
    f"{DSL}.generate_mlir": {"funcBody", "args", "kwonlyargs", "compile_only"},
    f"{DSL}.compile_and_cache": {"module_hash", "no_cache", "no_jit_engine"},
    f"{DSL}._runtime_can_run_compiled": {"runtime_arch", "compiled_arch"},
    f"{LAUNCHER}.launch": set(),
    f"{TENSOR}.__init__": {"tensor"},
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


def moved_hook() -> str | None:
    for name, parameters in _HOOKS.items():
        if (hook := find(name)) is None or not parameters <= inspect.signature(hook).parameters.keys():
            return name.partition(":")[2]
    return None


def user_frame() -> FrameType | None:
    """Returns the innermost frame that is neither the DSL's nor machinery."""
    own = os.path.dirname(sys.modules["cutlass"].__file__ or "") + os.sep
    return sites.user_frame_outside(lambda frame: frame.f_code.co_filename.startswith(own))
