"""Launches on a real GPU. Most of these errors poison the context, so use a process for each launch."""

import array
import ctypes
from typing import Any

from shmemdoctor.cuda import nvrtc


class LaunchError(Exception):
    """The compiler or the driver refused, for the reason in the message."""


def load(source: str, name: str, macros: tuple[tuple[str, int], ...], heap_limit: int | None) -> Any:
    """Compiles a kernel for the first visible GPU, and returns its function. None leaves the heap as it is."""
    from cuda.bindings import driver as cuda

    _checked(cuda.cuInit(0))
    device = _checked(cuda.cuDeviceGet(0))
    _checked(cuda.cuCtxSetCurrent(_checked(cuda.cuDevicePrimaryCtxRetain(device))))
    attribute = cuda.CUdevice_attribute
    versions = (
        attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR,
        attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR,
    )
    arch = "sm_" + "".join(str(_checked(cuda.cuDeviceGetAttribute(one, device))) for one in versions)
    compiled = nvrtc.compile_source(source, arch, macros)
    if not compiled.cubin:
        raise LaunchError(nvrtc.first_errors(compiled.log))
    if heap_limit is not None:
        _checked(cuda.cuCtxSetLimit(cuda.CUlimit.CU_LIMIT_MALLOC_HEAP_SIZE, heap_limit))
    return _checked(cuda.cuModuleGetFunction(_checked(cuda.cuModuleLoadData(compiled.cubin)), name.encode()))


def launch(function: Any, items: int, threads: int, dynamic_shared: int, *, opt_in: bool) -> list[float]:
    from cuda.bindings import driver as cuda

    if opt_in:
        most = cuda.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        _checked(cuda.cuFuncSetAttribute(function, most, dynamic_shared))
    results = array.array("f", [0.0] * items)
    address, size = results.buffer_info()[0], 4 * items
    out = _checked(cuda.cuMemAlloc(size))
    _checked(cuda.cuMemcpyHtoD(out, address, size))
    shape = -(-items // threads), 1, 1, threads, 1, 1
    arguments = (int(out), items), (ctypes.c_void_p, ctypes.c_int)
    _checked(cuda.cuLaunchKernel(function, *shape, dynamic_shared, 0, arguments, 0))
    _checked(cuda.cuCtxSynchronize())
    _checked(cuda.cuMemcpyDtoH(address, out, size))
    return results.tolist()


def _checked(answer: tuple[Any, ...]) -> Any:
    if int(answer[0]):
        raise LaunchError(f"CUDA error {int(answer[0])} ({answer[0].name})")
    return answer[-1]
