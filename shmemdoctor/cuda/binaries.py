"""Compiles CUDA C++ with NVRTC, which needs no toolkit or driver, and reads the figures of compiled kernels."""

import ctypes
import functools
import re
import subprocess
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from shmemdoctor.errors import UnsupportedSystemError
from shmemdoctor.system import cuobjdump

HOW_TO_GET = "pip install cuda-bindings nvidia-cuda-nvrtc, or install shmemdoctor with its [cuda] extra"


@dataclass(frozen=True)
class NvrtcResult:
    log: str
    """The log includes what the assembler says of each kernel."""
    ptx: str = ""
    cubin: bytes = b""


@functools.cache
def _binding() -> Any:
    try:
        from cuda.bindings import nvrtc

        nvrtc.nvrtcVersion()
    except Exception as error:  # the binding has its own classes for a library that is missing
        raise UnsupportedSystemError(f"CUDA C++ needs NVRTC: {HOW_TO_GET}") from error
    return nvrtc


def targets() -> list[str]:
    """Returns the architectures that NVRTC compiles for, oldest first."""
    return [f"sm_{number}" for number in sorted(_binding().nvrtcGetSupportedArchs()[1])]


def target_for(arch: str) -> str | None:
    """A GPU that is older than any target is judged by the oldest. One that is newer, or lies between, gets None."""
    known = targets()
    if arch in known:
        return arch
    return known[0] if int(arch[3:]) < int(known[0][3:]) else None


@functools.lru_cache(maxsize=256)
def compile_source(
    source: str, arch: str, macros: tuple[tuple[str, int], ...] = (), includes: tuple[str, ...] = ()
) -> NvrtcResult:
    nvrtc = _binding()
    program = nvrtc.nvrtcCreateProgram(source.encode(), b"kernel.cu", 0, [], [])[1]

    def result(name: str) -> bytes:
        data = b" " * getattr(nvrtc, f"nvrtcGet{name}Size")(program)[1]
        getattr(nvrtc, f"nvrtcGet{name}")(program, data)
        return bytes(data)

    # A real target: for a virtual one the assembler does not run, and a static overflow is missed.
    options = [f"-arch={arch}", "--ptxas-options=-v"]
    options += [f"-D{name}={value}" for name, value in macros]
    options += [f"-I{path}" for path in includes]
    if nvrtc.nvrtcVersion()[1:] >= (12, 9):
        options.append("--no-cache")  # with a driver it would keep its own cache, whose hits have no log
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), [option.encode() for option in options])
        log = result("ProgramLog").decode(errors="replace").replace("\0", "")
        if int(status):
            return NvrtcResult(log)
        return NvrtcResult(log, result("PTX").decode(errors="replace").rstrip("\0"), result("CUBIN"))
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def first_errors(log: str) -> str:
    return "\n".join([line.strip() for line in log.splitlines() if re.search(r"error|fatal", line)][:4]) or log[:300]


class CodeError(Exception):
    """The code cannot be compiled for a device."""


@dataclass(frozen=True)
class Code:
    """Describes one kernel, compiled for one architecture."""

    name: str
    arch: str
    static_shared: int
    registers: int | None = None
    stack: int | None = None
    spills: int | None = None
    bound: int | None = None
    """The most threads that its launch bounds allow."""
    static_limit: int | None = None
    """The limit on static shared memory, if the assembler refused the kernel for passing it."""


def code_in(path: Path, arch: str, *, with_bounds: bool) -> list[Code]:
    """Reads each kernel once. Of the copies in a library, the one that needs most is kept."""
    codes: dict[str, Code] = {}
    for usage in cuobjdump.usage_in(path, arch):
        if usage.registers:  # otherwise it is a device function
            other = codes.get(usage.name, Code(usage.name, arch, 0))
            shared = max(usage.static_shared(cuobjdump.number_of(arch) // 10), other.static_shared)
            registers = max(usage.registers, other.registers or 0)
            codes[usage.name] = Code(usage.name, arch, shared, registers, usage.stack)
    bounds = dict(cuobjdump.launch_bounds_in(path, arch)) if with_bounds else {}
    return [replace(code, bound=bounds.get(name)) for name, code in codes.items()]


def assemble(path: Path, ptx: str, arch: str) -> list[Code]:
    """Assembles PTX with the first ptxas that takes it. Each knows only some targets and PTX versions."""
    if specific := re.search(rf"^\.target\s+({arch}[af])\b", ptx, re.MULTILINE):
        arch = specific[1]
    with tempfile.TemporaryDirectory() as folder:
        for assembler in cuobjdump.tools("ptxas*"):
            command = [assembler, "-v", f"--gpu-name={arch}", str(path.absolute()), "-o", f"{folder}/out"]
            done = subprocess.run(command, capture_output=True, text=True, errors="replace")
            codes = from_assembler(done.stderr, arch, ptx)
            if not done.returncode or any(code.static_limit for code in codes):
                return codes
    raise CodeError(first_errors(done.stderr))


def from_assembler(log: str, arch: str, ptx: str) -> list[Code]:
    """Reads the kernels' figures from what `ptxas -v` prints."""
    refused = re.findall(r"function '(\S+)' uses too much shared data \((0x\w+) bytes.*?(0x\w+) max", log)
    codes = [Code(name, arch, int(needed, 16), static_limit=int(limit, 16)) for name, needed, limit in refused]
    for name, text in re.findall(r"Compiling entry function '(\S+)'(.*?)(?=Compiling entry|\Z)", log, re.DOTALL):
        if all(name != other for other, *_ in refused):
            shared = _figure(r"(\d+) bytes smem", text) or 0
            registers = _figure(r"Used (\d+) registers", text)
            stack = _figure(r"(\d+) bytes stack frame", text)
            spills = _figure(r"(\d+) bytes spill stores", text)
            codes.append(Code(name, arch, shared, registers, stack, spills, _bound(ptx, name)))
    return codes


def _figure(pattern: str, text: str) -> int | None:
    found = re.search(pattern, text)
    return int(found[1]) if found else None


def _bound(ptx: str, name: str) -> int | None:
    found = re.search(rf"\.entry {re.escape(name)}\s*\([^{{]*?\.(?:max|req)ntid (\d+)(?:, *(\d+))?(?:, *(\d+))?", ptx)
    return int(found[1]) * int(found[2] or 1) * int(found[3] or 1) if found else None


@functools.cache
def _demangler() -> ctypes.CDLL | None:
    try:
        return ctypes.CDLL("libstdc++.so.6")
    except OSError:
        return None


@functools.lru_cache(maxsize=1 << 16)
def demangled(name: str) -> str:
    library = _demangler() if name.startswith("_Z") else None
    if library is None:
        return name
    demangle = library["__cxa_demangle"]
    demangle.restype = ctypes.c_void_p
    address = demangle(name.encode(), None, None, None)
    if not address:
        return name
    text = ctypes.string_at(address).decode(errors="replace")
    library.free(ctypes.c_void_p(address))
    return text
