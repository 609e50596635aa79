"""Lowers a traced module again, with swap. This serves `run` and `check`, and needs only the DSL's own compiler."""

import contextlib
import importlib
import re
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from shmemdoctor.healing.room import Room, UnhealableError
from shmemdoctor.languages.cute import internals, modules
from shmemdoctor.model import Heal
from shmemdoctor.ptx import UnswappableError, swap_kernels

_BACK_END = "cute-to-nvvm{"
_DUMPS = re.compile(r"dump-\w+-path='[^']*'")
_CAPACITY = "cute.smem_capacity_bytes"
_HEADER = re.compile(r"^\s*\.(version|target|address_size)\b.*", re.MULTILINE)
ONLY_STATIC = "only its static arrays take it past the limit, and the DSL does not tell of those"


class Traced(NamedTuple):
    """Holds what the DSL's compiler is given."""

    bytecode: bytes
    pipeline: str

    @classmethod
    def of(cls, dsl: Any, given: Mapping[str, Any]) -> "Traced":
        """`given` has the arguments of the DSL's `compile_and_cache`."""
        pipeline = dsl.preprocess_pipeline(dsl._get_pipeline(given["pipeline"]), internals.target_of(dsl))
        return cls(modules.bytecode_of(given["module"]), pipeline)

    @property
    def arch(self) -> str:
        return "".join(re.findall(r"cubin-chip=(\w+)", self.pipeline)[-1:])


def build(traced: Traced, room: Room) -> tuple[str, dict[str, Heal]]:
    """Returns the lowered module, and the heal of each kernel that has needed one."""
    if _BACK_END not in traced.pipeline:
        raise UnhealableError("it is compiled by a pipeline of its own")
    pipeline = _DUMPS.sub("", traced.pipeline)
    try:
        text, ptx = _without_limit(traced.bytecode, pipeline)
        lowered = modules.read_module(text)
        sizes = {symbol: size for symbol, size in lowered.dynamic.items() if size and size > room.limit}
        if not sizes or sizes.keys() & lowered.undersized:
            raise UnhealableError("it allocates more than its launch asks for" if sizes else ONLY_STATIC)
        if not modules.oversized_in(text):  # which is all that `run` goes by
            raise UnhealableError(f"it is compiled for {traced.arch}, and is within that limit")
        ptx, kernels = swap_kernels(
            ptx, sizes, room.limit, multiprocessors=room.multiprocessors, capacity=room.capacity
        )
        binary = _assembled(ptx, pipeline)
    except UnswappableError as error:
        raise UnhealableError(str(error)) from None
    except _mlir("ir").MLIRError as error:
        raise UnhealableError(f"it does not compile ({modules.summary_of(error)})") from None
    heals = {symbol: Heal(one.shared, 1, 1, one.swapped, one.space) for symbol, one in kernels.items()}
    return modules.with_kernels(text, binary, {symbol: heal.shared for symbol, heal in heals.items()}), heals


def _without_limit(bytecode: bytes, pipeline: str) -> tuple[str, str]:
    """Returns the lowered module and its PTX. From 4.9 the first passes give the allocator a limit, which is lifted."""
    front, _, back = pipeline.partition(_BACK_END)
    with _parsed(bytecode) as module, tempfile.TemporaryDirectory() as folder:
        _run(module, front.rstrip(", ") + ")")
        for operation in module.body.operations:
            if _CAPACITY in operation.attributes:
                del operation.attributes[_CAPACITY]
        _run(module, f"builtin.module({_BACK_END}dump-ptx-path='{Path(folder, 'kernels')}' {back}")
        (dumped,) = Path(folder).iterdir()
        return str(module), dumped.read_text(encoding="utf-8").rstrip("\0")


def _assembled(ptx: str, pipeline: str) -> bytes:
    """The DSL brings no ptxas but the one inside its compiler, which takes PTX as the assembly of an empty module."""
    with _parsed("module attributes {gpu.container_module} { gpu.module @kernels {} }") as module:
        code = _mlir("ir").StringAttr.get(_HEADER.sub("", ptx))
        module.body.operations[0].attributes["llvm.module_asm"] = _mlir("ir").ArrayAttr.get([code])
        _run(module, pipeline)
        return modules.read_module(str(module)).binary


@contextlib.contextmanager
def _parsed(code: bytes | str) -> Iterator[Any]:
    """Each module gets a context of its own, since before 4.9 a context makes only one binary."""
    with _mlir("ir").Context() as context:
        context.enable_multithreading(False)
        yield _mlir("ir").Module.parse(code)


def _run(module: Any, pipeline: str) -> None:
    passes = _mlir("passmanager").PassManager.parse(pipeline)
    passes.enable_verifier(False)  # as the DSL has it
    passes.run(module.operation)


def _mlir(name: str) -> Any:
    return importlib.import_module(f"cutlass._mlir.{name}")
