"""Keeps Triton away from the user's caches, and from work that only serves a cache."""

import contextlib
import functools
import hashlib
import os
import shutil
import sys
from pathlib import Path
from typing import Any

import triton
import triton.compiler
import triton.runtime.cache

from shmemdoctor.hooks.monkeypatches import Monkeypatches

_SAMPLE = 1 << 18
_ELSEWHERE = ("TRITON_CACHE_MANAGER", "TRITON_REMOTE_CACHE_BACKEND", "TRITON_KERNEL_DUMP", "TRITON_KERNEL_OVERRIDE")
_COMPILER_PREFIXES = ("TRITON_", "MLIR_", "LLVM_", "NVPTX_", "AMDGCN_", "PTXAS_", "DISABLE_", "ENABLE_", "USE_")
_WITHOUT_EFFECT = ("TRITON_CACHE_DIR", "TRITON_HOME", "TRITON_PRINT_AUTOTUNING", "TRITON_CACHE_AUTOTUNING")


def use_folder(folder: str) -> None:
    """Moves Triton's cache, whatever a script has set through the environment or through `triton.knobs`."""
    for name in _ELSEWHERE:
        os.environ.pop(name, None)
    os.environ["TRITON_CACHE_DIR"] = folder
    if knobs := getattr(triton, "knobs", None):
        knobs.cache.dir = folder
        knobs.cache.manager_class = None


def skip_build_hash() -> None:
    """Triton hashes its own few hundred megabytes to key its cache, which here starts empty and is thrown away."""
    homes = ("runtime.cache", "runtime.autotuner", "runtime.jit", "compiler.compiler", "common.backend")
    for module in (sys.modules.get(f"triton.{home}") for home in homes):
        for name in ("triton_key", "version_key", "compute_core_version_key"):
            if hasattr(module, name):
                setattr(module, name, lambda: "unkeyed")


def skip_saving_ir(patches: Monkeypatches) -> None:
    """Printing the IR after each stage takes as long as some stages do."""
    put = triton.runtime.cache.FileCacheManager.put

    def put_text_only(self: Any, data: Any, *arguments: Any, **options: Any) -> Any:
        if isinstance(data, (str, bytes)):
            return put(self, data, *arguments, **options)
        return put(self, "", *arguments, **options) if "USE_IR_LOC" in os.environ else os.devnull  # that needs a file

    patches.set(triton.runtime.cache.FileCacheManager, "put", put_text_only)


def build_identity() -> str:
    """Tells apart two builds or edited copies of one version, but not two installs of one wheel, as in CI."""
    root, digest = Path(triton.__file__).parent, hashlib.sha256(triton.__version__.encode())
    for folder, subfolders, names in os.walk(root):
        subfolders[:] = sorted(set(subfolders) - {"__pycache__", "include"})
        for name in sorted(names):
            digest.update(os.fsencode(name) + _sample_of(Path(folder, name)))
    return digest.hexdigest()


def _sample_of(path: Path) -> bytes:
    """Returns a source file whole, and of a binary its size and its ends, which hold its build ID and its tables."""
    with path.open("rb") as file:
        if (size := path.stat().st_size) <= 2 * _SAMPLE or path.suffix == ".py":
            return file.read()
        head = file.read(_SAMPLE)
        file.seek(-_SAMPLE, os.SEEK_END)
        return str(size).encode() + head + file.read()


def compiler_environment() -> str:
    """Returns the variables that can change what the compiler does."""
    names = (name for name in os.environ if name.startswith(_COMPILER_PREFIXES) and name not in _WITHOUT_EFFECT)
    settings = {name: os.environ[name] for name in names}
    if declared := getattr(sys.modules["triton.compiler.compiler"], "get_cache_invalidating_env_vars", None):
        settings.update(declared())
    tools = {name: _tool_identity(path) for name, path in settings.items() if name.endswith("_PATH")}
    return str(sorted({**settings, **tools}.items()))


def _tool_identity(path: str) -> str:
    """Another ptxas may be installed at the same path."""
    with contextlib.suppress(OSError):
        status = os.stat(found := shutil.which(path) or path)
        return f"{path} {_digest_of(found, (status.st_ino, status.st_size, status.st_ctime_ns))}"
    return path


@functools.cache
def _digest_of(path: str, _version: object) -> str:
    return hashlib.sha256(_sample_of(Path(path))).hexdigest()


def has_custom_pipeline() -> bool:
    """Tells whether the script has hooked into the compiler, so that no key can describe what it will do."""
    runtime = getattr(getattr(triton, "knobs", None), "runtime", None)
    return getattr(runtime, "add_stages_inspection_hook", None) is not None
