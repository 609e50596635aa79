"""Reads what the DSL's compiler gives: a module of host code with the kernels' binary in it, or an error."""

import re
from typing import NamedTuple

from shmemdoctor.errors import without_colours

_BINARY = re.compile(r'@kernels_binary\("([^"]*)"')
_ESCAPE = re.compile(rb"\\([0-9A-F]{2}|\\)")
# A launch fills in a cudaLaunchConfig_t, whose field 2 is dynamicSmemBytes, and then names its kernel.
_LAUNCH_STEP = re.compile(
    r"(?P<constant>%\w+) = llvm\.mlir\.constant\((?P<value>\d+) : i64\)"
    r"|(?P<field>%\w+) = llvm\.getelementptr %\w+\[0, 2\] .*struct<\(array<3 x i32>, array<3 x i32>, i64,"
    r"|llvm\.store (?P<stored>%\w+), (?P<target>%\w+) : i64"
    r'|llvm\.mlir\.addressof @"?kernels_(?P<symbol>[^\s"]+)'
    r"|(?P<launch>llvm\.call @_cudaLaunchKernel)"
)
# The text of this complaint always stays, but the code that prints it is folded away where the launch asks for enough.
_UNDERSIZED = re.compile(r"""@(\w+)\("[^"]*shared memory usage in '@kernels::@(\S+?)' may exceed""")
_ALLOCATOR_OVERFLOW = re.compile(
    r"(?P<message>'[\w.]+' op Allocated smem size in bytes (?P<size>\d+) exceeds[^\n]*)"
    r".*?failed to lower shared memory allocation in kernel: (?P<symbol>\S+)",
    re.DOTALL,
)
_STATIC_OVERFLOW = re.compile(
    r"(?P<message>Entry function '(?P<symbol>\S+)' uses too much shared data \((?P<size>0x\w+) bytes[^)]*\))"
)


class Lowered(NamedTuple):
    binary: bytes
    dynamic: dict[str, int | None]
    """Each kernel is launched with this much dynamic shared memory. None is a size that the host works out."""
    undersized: frozenset[str]
    """These kernels may allocate more than their launch asks for."""


class Overflow(NamedTuple):
    size: int
    message: str


def read_module(text: str) -> Lowered:
    dynamic: dict[str, int | None] = {}
    for function in text.split("llvm.func ")[1:]:
        for symbol, size in _launches_in(function):
            earlier = dynamic.get(symbol, 0)  # an unrolled loop launches one kernel several times
            dynamic[symbol] = None if size is None or earlier is None else max(size, earlier)
    escaped = found[1].encode() if (found := _BINARY.search(text)) else b""
    binary = _ESCAPE.sub(lambda code: code[1] if code[1] == b"\\" else bytes.fromhex(code[1].decode()), escaped)
    undersized = frozenset(symbol for name, symbol in _UNDERSIZED.findall(text) if f"addressof @{name} " in text)
    return Lowered(binary, dynamic, undersized)


def _launches_in(function: str) -> list[tuple[str, int | None]]:
    constants: dict[str, int] = {}
    launches, field, symbol, size = [], None, "", None
    for step in _LAUNCH_STEP.finditer(function):
        if step["constant"]:
            constants[step["constant"]] = int(step["value"])
        elif step["field"]:
            field = step["field"]
        elif step["stored"] and step["target"] == field:
            size = constants.get(step["stored"])
        elif step["symbol"]:
            symbol = step["symbol"]
        elif step["launch"]:
            launches.append((symbol, size))
            field, symbol, size = None, "", None
    return launches


def overflows_in(error: Exception) -> dict[str, Overflow]:
    """Returns the kernels that the compiler has refused for their shared memory."""
    text = without_colours(f"{getattr(error, 'raw_error', '')}\n{getattr(error, 'ptxas_error', '')}")
    found = (*_ALLOCATOR_OVERFLOW.finditer(text), *_STATIC_OVERFLOW.finditer(text))
    return {one["symbol"]: Overflow(int(one["size"], 0), one["message"]) for one in found}


def summary_of(error: Exception) -> str:
    lines = [line.strip() for line in without_colours(str(error)).splitlines() if line.strip()]
    telling = [line for line in lines if line.lower().startswith("error")] or lines[:1] or [""]
    return f"{type(error).__name__}: {telling[-1]:.300}"
