"""Describes a CUDA C++ kernel and how it is launched, and launches it on a real GPU."""

import array
import ctypes
from dataclasses import dataclass, field
from typing import Any

from shmemdoctor.cuda import binaries
from shmemdoctor.model import Setting

DEFAULT_HEAP = 8 << 20


class LaunchError(Exception):
    """The compiler or the driver refused, for the reason in the message."""


@dataclass(frozen=True)
class Kernel:
    """`name` is `extern "C"` and takes `(float* out, int items)`. There is a thread, and an output, for each item."""

    source: str
    name: str
    items: int
    threads: int
    """A block has this many threads. The source can use the number as the macro THREADS."""
    dynamic_shared: int = 0
    opt_in: bool = False
    """Says whether the host asks for more than 48 KiB of shared memory."""
    heap_limit: int = DEFAULT_HEAP
    switches: dict[str, int] = field(default_factory=dict)
    """These are macros that are 0 or 1. Turning one on is tried as a fix."""

    @property
    def macros(self) -> tuple[tuple[str, int], ...]:
        return (*self.switches.items(), *([("THREADS", self.threads)] if "THREADS" in self.source else []))

    @property
    def setting(self) -> Setting:
        shared: Setting = {"dynamic_shared": self.dynamic_shared, "opt_in": self.opt_in} if self.dynamic_shared else {}
        heap = {"heap_limit": self.heap_limit} if "malloc" in self.source else {}
        return {"threads": self.threads, **shared, **heap, **self.switches}

    def launch(self) -> list[float]:
        """Launches the kernel on the first visible GPU, and returns its outputs.

        Most errors poison the context, so use a process for each launch.
        """
        from cuda.bindings import driver as cuda

        compiled = binaries.compile_source(self.source, _use_first_gpu(cuda), self.macros)
        if not compiled.cubin:
            raise LaunchError(binaries.first_errors(compiled.log))
        if self.heap_limit != DEFAULT_HEAP:
            _checked(cuda.cuCtxSetLimit(cuda.CUlimit.CU_LIMIT_MALLOC_HEAP_SIZE, self.heap_limit))
        module = _checked(cuda.cuModuleLoadData(compiled.cubin))
        function = _checked(cuda.cuModuleGetFunction(module, self.name.encode()))
        if self.opt_in:
            most = cuda.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            _checked(cuda.cuFuncSetAttribute(function, most, self.dynamic_shared))
        results = array.array("f", [0.0] * self.items)
        address, size = results.buffer_info()[0], 4 * self.items
        out = _checked(cuda.cuMemAlloc(size))
        _checked(cuda.cuMemcpyHtoD(out, address, size))
        shape = -(-self.items // self.threads), 1, 1, self.threads, 1, 1
        arguments = (int(out), self.items), (ctypes.c_void_p, ctypes.c_int)
        _checked(cuda.cuLaunchKernel(function, *shape, self.dynamic_shared, 0, arguments, 0))
        _checked(cuda.cuCtxSynchronize())
        _checked(cuda.cuMemcpyDtoH(address, out, size))
        return results.tolist()


def _use_first_gpu(cuda: Any) -> str:
    """Makes the context of the first visible GPU current, and returns its architecture."""
    _checked(cuda.cuInit(0))
    device = _checked(cuda.cuDeviceGet(0))
    _checked(cuda.cuCtxSetCurrent(_checked(cuda.cuDevicePrimaryCtxRetain(device))))
    attribute = cuda.CUdevice_attribute
    major = _checked(cuda.cuDeviceGetAttribute(attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, device))
    minor = _checked(cuda.cuDeviceGetAttribute(attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, device))
    return f"sm_{major}{minor}"


def _checked(answer: tuple[Any, ...]) -> Any:
    if int(answer[0]):
        raise LaunchError(f"CUDA error {int(answer[0])} ({answer[0].name})")
    return answer[-1]
