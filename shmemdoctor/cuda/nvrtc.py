"""Compiles with NVRTC, which needs neither a toolkit nor a driver."""

import functools
import re
from dataclasses import dataclass
from typing import Any

from shmemdoctor.errors import UnsupportedSystemError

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
