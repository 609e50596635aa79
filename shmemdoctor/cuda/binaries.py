"""Reads compiled code with NVIDIA's own tools.

Hands a large library to cuobjdump in parts, since it unpacks and holds all the code that it is given.
"""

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
from typing import BinaryIO

from shmemdoctor.cuda.judging import Code, from_assembler
from shmemdoctor.cuda.nvrtc import first_errors
from shmemdoctor.errors import UsageError
from shmemdoctor.system.cuobjdump import tools

PART_BYTES = 1 << 22
_SIGNATURE = bytes.fromhex("50ed55ba01001000")  # a fatbin's magic number, version and header size
_HEADER, _CHUNK = 16, 1 << 20


def parts_of(path: Path) -> Iterator[Path]:
    """Yields files that together hold all of its fatbins. Each is replaced by the next."""
    status = path.stat()
    if status.st_size < PART_BYTES or not (spans := _spans(path, status.st_size, status.st_mtime_ns)):
        yield path
        return
    with path.open("rb") as source, tempfile.NamedTemporaryFile(suffix=".fatbin") as part:
        for number, (start, size) in enumerate(spans, 1):
            source.seek(start)
            part.write(source.read(size))
            if part.tell() >= PART_BYTES or number == len(spans):
                part.truncate()
                part.flush()
                yield Path(part.name)
                part.seek(0)


@functools.lru_cache(maxsize=4)
def _spans(path: Path, length: int, _modified: int) -> list[tuple[int, int]]:
    spans, position = [], 0
    with path.open("rb") as file:
        while (start := _find_signature(file, position)) is not None:
            file.seek(start + len(_SIGNATURE))
            size = _HEADER + int.from_bytes(file.read(8), "little")
            is_fatbin = size > _HEADER and start + size <= length
            spans += [(start, size)] if is_fatbin else []
            position = start + (size if is_fatbin else 1)
    return spans


def _find_signature(file: BinaryIO, position: int) -> int | None:
    while file.seek(position) >= 0 and len(chunk := file.read(_CHUNK)) >= _HEADER:
        if (at := chunk.find(_SIGNATURE)) >= 0:
            return position + at
        position += len(chunk) - len(_SIGNATURE) + 1
    return None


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
