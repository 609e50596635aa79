"""Supports Triton 2.x, which allocates shared memory inside one C++ call, so its early stop follows the LLVM IR."""

import functools
import importlib
import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import triton
import triton.compiler

from shmemdoctor.system.monkeypatches import Monkeypatches
from shmemdoctor.system.processes import was_killed_from_outside

IS_ACTIVE = not hasattr(triton.compiler, "make_backend")
_HAS_SOURCES = hasattr(triton.compiler, "ASTSource")  # from 2.3
_NOT_OPTIONS = ("signature", "constants", "configs", "device")
_STAGES = {"optimize_ttgir": "ttgir", "translate_triton_gpu_to_llvmir": "llir", "translate_llvmir_to_ptx": "ptx"}


class Target(NamedTuple):
    backend: str
    arch: Any


@dataclass
class LooseASTSource:
    """Before 2.3 these are separate arguments of `compile`."""

    fn: Any
    signature: Any
    constants: dict[Any, Any]
    attrs: Any


class _Measured(BaseException):
    """Ends the compile, which would catch an Exception."""


def source_and_options(source: Any, options: Any, others: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    if _HAS_SOURCES:
        return source, dict(options or {})
    loose = LooseASTSource(source, others["signature"], others.get("constants", {}), others["configs"][0])
    return loose, {name: value for name, value in others.items() if name not in _NOT_OPTIONS}


def compile_with(compile_: Callable[..., Any], source: Any, target: Target, options: dict[str, Any]) -> Any:
    if target.backend != "cuda":
        raise NotImplementedError("this release has no AMD backend")
    if _HAS_SOURCES:
        return compile_(source, target=tuple(target), options=options)
    given = {"signature": source.signature, "constants": source.constants, "configs": (source.attrs,)}
    return compile_(source.fn, **given, **options, cc=target.arch)


def measure(
    patches: Monkeypatches, compile_: Callable[[], Any], on_stage: Callable[[str], object], *, whole: bool
) -> tuple[int, bytes | None]:
    """Returns the shared memory and, if `whole`, the binary. It stops short of the launcher, which needs a driver."""
    home = importlib.import_module("triton.compiler.backends.cuda" if _HAS_SOURCES else "triton.compiler.compiler")
    found: list[Any] = []

    def keep(is_last: bool, original: Any, *arguments: Any) -> Any:
        found.append(original(*arguments))
        if is_last:
            raise _Measured
        return found[-1]

    def announce(stage: str, original: Any, *arguments: Any) -> Any:
        on_stage(stage)
        return original(*arguments)

    for name, stage in _STAGES.items():
        if hasattr(home, name):
            patches.wrap(home, name, functools.partial(announce, stage))
    patches.wrap(home, "get_shared_memory_size", functools.partial(keep, not whole))
    patches.wrap(home, "compile_ptx_to_cubin", functools.partial(keep, True))
    patches.set(home, "make_stub", lambda *_, **__: "")
    os.environ["HOME"] = os.environ["TRITON_CACHE_DIR"]  # 2.2 writes every stage below ~/.triton
    try:
        compile_()
    except _Measured:
        return int(found[0]), found[-1] if whole else None
    except RuntimeError as error:
        # C++ runs ptxas here, and prints 0 for a signal that no shell has turned into a status.
        code = re.search(r"`ptxas` failed with error code (\d+)", str(error))
        if code and (code[1] == "0" or was_killed_from_outside(int(code[1]))):
            raise OSError("ptxas was killed from outside") from error
        raise
    raise OSError("Triton answered from a cache that should have been empty")
