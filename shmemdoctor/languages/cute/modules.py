"""Reads and changes what the DSL's compiler gives: host code with the kernels' binary in it, or an error."""

import io
import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from shmemdoctor.errors import without_colours
from shmemdoctor.ptx.changes import edited

NO_PASSES = "builtin.module()"
_BINARY = re.compile(r'@kernels_binary\("([^"]*)"')
_ESCAPE = re.compile(rb"\\([0-9A-F]{2}|\\)")
# A launch fills in a cudaLaunchConfig_t, whose field 2 is dynamicSmemBytes, and then names its kernel.
_LAUNCH_STEP = re.compile(
    r"(?P<function>llvm\.func )"
    r"|(?P<constant>%\w+) = llvm\.mlir\.constant\((?P<value>\d+) : i64\)"
    r"|(?P<field>%\w+) = llvm\.getelementptr %\w+\[0, 2\] .*struct<\(array<3 x i32>, array<3 x i32>, i64,"
    r"|llvm\.store (?P<stored>%\w+), (?P<target>%\w+) : i64"
    r'|llvm\.mlir\.addressof @"?kernels_(?P<symbol>[^\s"]+)'
    r"|(?P<launch>llvm\.call @_cudaLaunchKernel)"
)
# The text of these complaints always stays, but the code that prints one is folded away where it cannot apply.
_UNDERSIZED = re.compile(r"""@(\w+)\("[^"]*shared memory usage in '@kernels::@(\S+?)' may exceed""")
_OVERSIZED = re.compile(r"""\("(\\0A)Error: kernel '@kernels::@(\S+?)' launch shared memory[^"]*Max: (\d+) bytes""")
_ALLOCATOR_OVERFLOW = re.compile(
    r"(?P<message>'[\w.]+' op Allocated smem size in bytes (?P<size>\d+) exceeds[^\n]*)"
    r".*?failed to lower shared memory allocation in kernel: (?P<symbol>\S+)",
    re.DOTALL,
)
_STATIC_OVERFLOW = re.compile(
    r"(?P<message>Entry function '(?P<symbol>\S+)' uses too much shared data \((?P<size>0x\w+) bytes[^)]*\))"
)


class LoweredModule(NamedTuple):
    binary: bytes
    dynamic: dict[str, int | None]
    """Each kernel is launched with this much dynamic shared memory. None is a size that the host works out."""
    undersized: frozenset[str]
    """These kernels may allocate more than their launch asks for."""


class CompilerRefusal(NamedTuple):
    size: int
    message: str


class _Launch(NamedTuple):
    symbol: str
    size: int | None
    store: "re.Match[str] | None"
    """This instruction gives it its size."""


def read_module(text: str) -> LoweredModule:
    found = _BINARY.search(text)
    escaped = found[1].encode() if found else b""
    binary = _ESCAPE.sub(lambda code: code[1] if code[1] == b"\\" else bytes.fromhex(code[1].decode()), escaped)
    undersized = frozenset(symbol for name, symbol in _UNDERSIZED.findall(text) if f"addressof @{name} " in text)
    return LoweredModule(binary, _dynamic_in(text), undersized)


def oversized_in(text: str) -> dict[str, int]:
    """Returns the launches that pass the limit of the module's target, as the DSL knows it. That needs no driver."""
    limits = {symbol: int(limit) for _, symbol, limit in _OVERSIZED.findall(text)}
    return {symbol: size for symbol, size in _dynamic_in(text).items() if size and size > limits.get(symbol, size)}


def _dynamic_in(text: str) -> dict[str, int | None]:
    dynamic: dict[str, int | None] = {}
    for symbol, size, _ in _launches_in(text):
        earlier = dynamic.get(symbol, 0)  # an unrolled loop launches one kernel several times
        dynamic[symbol] = None if size is None or earlier is None else max(size, earlier)
    return dynamic


def _launches_in(text: str) -> Iterator[_Launch]:
    constants: dict[str, int] = {}
    field, symbol, store = None, "", None
    for step in _LAUNCH_STEP.finditer(text):
        if step["constant"]:
            constants[step["constant"]] = int(step["value"])
        elif step["field"]:
            field = step["field"]
        elif step["stored"]:
            store = step if step["target"] == field else store
        elif step["symbol"]:
            symbol = step["symbol"]
        else:
            if step["launch"]:
                yield _Launch(symbol, constants.get(store["stored"]) if store else None, store)
            else:
                constants.clear()
            field, symbol, store = None, "", None


def with_kernels(text: str, binary: bytes, sizes: Mapping[str, int]) -> str:
    """Returns the module with another binary, and with these of its kernels launched with other sizes."""
    edits = [(*found.span(1), "\\" + binary.hex("\\").upper()) for found in _BINARY.finditer(text)]
    edits += [(*found.span(1), "\\00") for found in _OVERSIZED.finditer(text) if found[2] in sizes]  # now empty
    for symbol, _, store in _launches_in(text):
        if store and symbol in sizes:
            name = f"%swap_{store.start()}"
            code = f"{name} = llvm.mlir.constant({sizes[symbol]} : i64) : i64\nllvm.store {name}"
            edits.append((store.start(), store.end("stored"), code))
    return edited(text, edits)


def overflows_in(error: Exception) -> dict[str, CompilerRefusal]:
    """Returns the kernels that the compiler has refused for their shared memory."""
    text = without_colours(f"{getattr(error, 'raw_error', '')}\n{getattr(error, 'ptxas_error', '')}")
    found = (*_ALLOCATOR_OVERFLOW.finditer(text), *_STATIC_OVERFLOW.finditer(text))
    return {one["symbol"]: CompilerRefusal(int(one["size"], 0), one["message"]) for one in found}


def summary_of(error: Exception) -> str:
    lines = [line.strip() for line in without_colours(str(error)).splitlines() if line.strip()]
    telling = [line for line in lines if line.lower().startswith("error")] or lines[:1] or [""]
    return f"{type(error).__name__}: {telling[-1]:.300}"


def bytecode_of(module: Any) -> bytes:
    written = io.BytesIO()
    module.operation.write_bytecode(written)
    return written.getvalue()


def replace_contents(module: Any, code: bytes | str) -> None:
    """The DSL expects its module to be lowered in place."""
    lowered = type(module).parse(code, module.context)
    for operation in list(module.body.operations):
        operation.erase()
    for operation in list(lowered.body.operations):
        module.body.append(operation)
    old, new = module.operation.attributes, lowered.operation.attributes
    for name in [old[index].name for index in range(len(old))]:
        del old[name]
    for index in range(len(new)):
        old[new[index].name] = new[index].attr
