"""Runs NVIDIA's cuobjdump, which the Triton wheel ships, and parses what it says of compiled code."""

import functools
import importlib.util
import math
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from shmemdoctor.errors import UnsupportedSystemError, UsageError

PART_BYTES = 1 << 22
_SIGNATURE = bytes.fromhex("50ed55ba01001000")  # a fatbin's magic number, version and header size
_HEADER, _CHUNK = 16, 1 << 20
_RESERVED = 1024
_NOTHING_FOUND = ("does not contain device code", "is not defined for option 'gpu-architecture'")


@dataclass(frozen=True)
class FunctionUsage:
    """What one function of a binary uses. A device function has no registers of its own."""

    name: str
    registers: int
    stack: int
    listed_shared: int

    def static_shared(self, major: int) -> int:
        """From capability 9 on, a binary counts the bytes that the driver reserves, which no block's limit includes."""
        counts_reserved = major >= 9 and self.listed_shared >= _RESERVED
        return self.listed_shared - _RESERVED if counts_reserved else self.listed_shared


def tools(pattern: str) -> list[str]:
    """Finds NVIDIA's programs of a name, those of the Triton in use first.

    Triton 2.1 ships too few, but the user's own has them.
    """
    spec = importlib.util.find_spec("triton")
    homes = [
        *([Path(spec.origin).parent] if spec and spec.origin else []),
        *(Path(entry, "triton") for entry in sys.path),
    ]
    shipped = (path for home in homes for path in sorted(home.glob(f"*/*/bin/{pattern}")))
    name = pattern.rstrip("*")
    if found := list(dict.fromkeys(str(path) for path in (*shipped, shutil.which(name)) if path)):
        return found
    raise UnsupportedSystemError(f"{name} was found neither in Triton's package nor on the PATH")


def usage_of(binary: bytes, folder: str | None = None) -> list[FunctionUsage]:
    """Returns the functions of a cubin or a fatbin, or none if it cannot be read. A copy is written in `folder`."""
    with tempfile.NamedTemporaryFile(suffix=".fatbin", dir=folder) as file:
        file.write(binary)
        file.flush()
        try:
            return list(_usages(_dump(Path(file.name), "-res-usage")))
        except (OSError, UnsupportedSystemError, UsageError):
            return []


def usage_in(path: Path, arch: str) -> Iterator[FunctionUsage]:
    """Yields the functions that a file holds for one architecture. A library may have several copies of one."""
    return _usages(_dump(path, "-res-usage", "-arch", arch), arch)


def _usages(lines: Iterable[str], arch: str | None = None) -> Iterator[FunctionUsage]:
    name, is_wanted = "", True
    for line in lines:
        if found := re.match(r"arch = (\w+)", line):
            is_wanted = arch in (None, found[1])
        elif found := re.match(r" Function (\S+):", line):
            name = found[1]
        elif found := re.search(r"REG:(\d+) STACK:(\d+) SHARED:(\d+)", line):
            registers, stack, shared = map(int, found.groups())
            if name and is_wanted:
                yield FunctionUsage(name, registers, stack, shared)


def architectures_in(path: Path, until: str | None = None) -> tuple[set[str], set[str]]:
    """Returns the architectures of a file's binary code, and of its PTX. It stops at any that `until` runs."""
    held: dict[str, set[str]] = {"cubin": set(), "ptx": set()}
    for line in _dump(path, "-lelf", "-lptx"):
        if found := re.search(r"\.(sm_\d+[af]?)\.(cubin|ptx)\s*$", line):
            held[found[2]].add(found[1])
            if until and runnable(held["cubin"], until):
                break
    return held["cubin"], held["ptx"]


def number_of(arch: str) -> int:
    return int(arch[3:].rstrip("af"))


def at_most(architectures: Iterable[str], device: str) -> list[str]:
    """Returns the architectures that are not too new, oldest first. `a` binds code to one, and `f` to one major."""
    own = number_of(device)
    return [
        arch
        for arch in sorted(architectures, key=lambda arch: (number_of(arch), arch))
        if number_of(arch) == own
        or (number_of(arch) < own and arch[-1] != "a" and (arch[-1] != "f" or number_of(arch) // 10 == own // 10))
    ]


def runnable(built_for: Iterable[str], device: str) -> list[str]:
    """Returns the architectures of binary code that a device runs: those of its major version, up to its minor."""
    return [arch for arch in at_most(built_for, device) if number_of(arch) // 10 == number_of(device) // 10]


def ptx_entries_in(path: Path, arch: str) -> set[str]:
    lines = (line for line in _dump(path, "-ptx", "-arch", arch) if ".entry" in line)
    return {name for line in lines for name in re.findall(r"\.entry\s+([\w$]+)", line)}


def launch_bounds_in(path: Path, arch: str) -> Iterator[tuple[str, int]]:
    """Yields each kernel that limits the threads of a block, with that limit."""
    name, is_bound = "", False
    for line in _dump(path, "-elf", "-arch", arch):
        if line.startswith(".nv.info."):
            name = line.strip().removeprefix(".nv.info.")
        elif "Attribute:" in line:
            is_bound = "EIATTR_MAX_THREADS" in line or "EIATTR_REQNTID" in line
        elif is_bound and "Value:" in line:
            yield name, math.prod(int(size, 16) for size in re.findall(r"0x\w+", line))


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


def parts_of(path: Path) -> Iterator[Path]:
    """Yields files that together hold all of a library's fatbins. Each is replaced by the next.

    cuobjdump unpacks and holds all the code that it is given, so it is handed a large library in parts.
    """
    status = path.stat()
    spans = _spans(path, status.st_size, status.st_mtime_ns) if status.st_size >= PART_BYTES else []
    if not spans:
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
    """Returns the start and the size of each fatbin."""
    spans, position = [], 0
    with path.open("rb") as file:
        while file.seek(position) < length - _HEADER:
            found = file.read(_CHUNK).find(_SIGNATURE)
            if found < 0:
                position += _CHUNK - len(_SIGNATURE) + 1
                continue
            start = position + found
            file.seek(start + len(_SIGNATURE))
            size = _HEADER + int.from_bytes(file.read(8), "little")
            if size > _HEADER and start + size <= length:
                spans.append((start, size))
                position = start + size
            else:
                position = start + 1
    return spans
