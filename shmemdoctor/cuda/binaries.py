"""Reads compiled code with NVIDIA's own tools."""

import contextlib
import ctypes
import functools
import math
import re
import subprocess
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from shmemdoctor.cuda.fatbins import parts_of
from shmemdoctor.cuda.nvrtc import first_errors
from shmemdoctor.cuda.tools import tools
from shmemdoctor.cuda.usage import Code, from_assembler
from shmemdoctor.errors import UsageError

_RESERVED, _RESERVED_FROM = 1024, 90
_NOTHING_FOUND = ("does not contain device code", "is not defined for option 'gpu-architecture'")


class CodeError(Exception):
    """The code cannot be compiled for a device."""


def _dump(path: Path, *options: str) -> Iterator[str]:
    for part in parts_of(path):
        command = [tools("cuobjdump")[0], *options, str(part.absolute())]
        with subprocess.Popen(
            command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, errors="replace"
        ) as process:
            last = ""
            for last in process.stdout or ():
                yield last
        if process.returncode and not any(words in last for words in _NOTHING_FOUND):
            raise UsageError(f"cannot read {path}: {' '.join(last.split())}")


def architectures_in(path: Path) -> tuple[set[str], set[str]]:
    """Returns the architectures of a file's binary code, and those of its PTX."""
    held: dict[str, set[str]] = {"cubin": set(), "ptx": set()}
    for line in _dump(path, "-lelf", "-lptx"):
        if found := re.search(r"\.(sm_\d+[af]?)\.(cubin|ptx)\s*$", line):
            held[found[2]].add(found[1])
    return held["cubin"], held["ptx"]


def ptx_entries_in(path: Path, arch: str) -> set[str]:
    lines = (line for line in _dump(path, "-ptx", "-arch", arch) if ".entry" in line)
    return {found[1] for line in lines if (found := re.search(r"\.entry\s+([\w$]+)", line))}


def code_in(path: Path, arch: str, *, with_bounds: bool) -> list[Code]:
    """Reads each kernel once. Of the copies in a library, the one that needs most is kept."""
    codes: dict[str, Code] = {}
    name, current = None, arch
    for line in _dump(path, "-res-usage", "-arch", arch):
        if found := re.match(r"arch = (\w+)", line):
            current = found[1]
        elif found := re.match(r" Function (\S+):", line):
            name = found[1]
        elif name and current == arch and (found := re.search(r"REG:(\d+) STACK:(\d+) SHARED:(\d+)", line)):
            registers, stack, shared = map(int, found.groups())
            shared -= _RESERVED * (number_of(arch) >= _RESERVED_FROM and shared >= _RESERVED)
            other = codes.get(name, Code(name, arch, 0))
            if registers:  # a device function has none of its own
                codes[name] = Code(
                    name, arch, max(shared, other.static_shared), max(registers, other.registers or 0), stack
                )
    for name, bound in _bounds(path, arch) if with_bounds else ():
        if name in codes:
            codes[name] = replace(codes[name], bound=bound)
    return list(codes.values())


def _bounds(path: Path, arch: str) -> Iterator[tuple[str, int]]:
    name, is_bound = "", False
    for line in _dump(path, "-elf", "-arch", arch):
        if line.startswith(".nv.info."):
            name = line.strip().removeprefix(".nv.info.")
        elif "Attribute:" in line:
            is_bound = "EIATTR_MAX_THREADS" in line or "EIATTR_REQNTID" in line
        elif is_bound and "Value:" in line:
            yield name, math.prod(int(size, 16) for size in re.findall(r"0x\w+", line))


def assemble(path: Path, ptx: str, arch: str) -> list[Code]:
    """Each ptxas knows only some targets and PTX versions."""
    with tempfile.TemporaryDirectory() as folder:
        for assembler in tools("ptxas*"):
            command = [assembler, "-v", f"--gpu-name={arch}", str(path.absolute()), "-o", f"{folder}/out"]
            done = subprocess.run(command, capture_output=True, text=True, errors="replace")
            codes = list(from_assembler(done.stderr, arch, ptx))
            if not done.returncode or any(code.static_limit for code in codes):
                return codes
    raise CodeError(first_errors(done.stderr))


def number_of(arch: str) -> int:
    return int(arch[3:].rstrip("af"))


@functools.cache
def _demangler() -> ctypes.CDLL | None:
    with contextlib.suppress(OSError):
        return ctypes.CDLL("libstdc++.so.6")
    return None


@functools.lru_cache(maxsize=1 << 16)
def demangled(name: str) -> str:
    if not name.startswith("_Z") or (library := _demangler()) is None:
        return name
    demangle = library["__cxa_demangle"]
    demangle.restype = ctypes.c_void_p
    if not (address := demangle(name.encode(), None, None, None)):
        return name
    text = ctypes.string_at(address).decode(errors="replace")
    library.free(ctypes.c_void_p(address))
    return text
