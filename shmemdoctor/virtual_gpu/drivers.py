"""Stands in for the driver's libraries where a script loads them through ctypes, as every copy of pynvml does.

Lets a library that is linked to the CUDA driver load without one. Each call of the driver then fails.
"""

import ctypes
import ctypes.util
import functools
import os
import re
import shutil
import struct
import subprocess
import tempfile
from collections.abc import Callable
from typing import Any

from shmemdoctor.examination.context import Context
from shmemdoctor.model import Device
from shmemdoctor.program import gpu_tools
from shmemdoctor.program.gpu_tools import names_in
from shmemdoctor.source import sites
from shmemdoctor.system.monkeypatches import Monkeypatches

_LIBRARY = re.compile(r"lib(cuda|cudart|nvidia-ml|amdhip64)(-\w+)?\.so")
_FUNCTION = re.compile(r"(cu|cuda|nvml|hip)[A-Z]")
_TEXTS = re.compile(r"Error(String|Name)")
_MONITORS = re.compile(r"nvml.*(Temperature|Power|Fan|Utilization|Energy|Processes|Throughput|Throttle|GetIndex)")
_NVIDIA_FILES, _AMD_FILES = ("/dev/nvidia0", "/dev/nvidiactl", "/proc/driver/nvidia/version"), ("/dev/kfd",)
_NOT_SUPPORTED, _NVML_NOT_SUPPORTED = 801, 3
# Arguments travel in registers, so one signature serves every function.
_Callback = ctypes.CFUNCTYPE(ctypes.c_size_t, *[ctypes.c_size_t] * 4)
_NO_TEXT = ctypes.create_string_buffer(b"not supported by the virtual GPU")
Answer = Callable[[tuple[int, ...]], object]


def install(patches: Monkeypatches, context: Context) -> None:
    device, known = context.device, _answers_for(context.device, context.gpus)

    def is_vendors(library: str) -> bool:
        return (library == "amdhip64") == device.is_amd

    def load(original: Any, library: Any, name: Any, *rest: Any, **options: Any) -> None:
        if not (found := _LIBRARY.match(os.path.basename(os.fsdecode(name or "")))):
            return original(library, name, *rest, **options)  # type: ignore[no-any-return]
        if not is_vendors(found[1]) and found[1] != "cudart":
            raise OSError(f"{name}: cannot open shared object file: No such file or directory")
        if found[1] == "cuda" and any(one.f_globals.get("__name__", "").startswith("cuda.") for one in sites.frames()):
            context.unanswered("a call of the CUDA driver from compiled code")
        try:
            # Other libraries may need the runtime's symbols, and loading it touches no GPU.
            original(library, name if found[1] in ("cudart", "amdhip64") else None, *rest, **options)
        except OSError:
            if not is_vendors(found[1]) or os.sep in os.fsdecode(name):
                raise
            original(library, None)
        library._name, library._is_virtual = name, is_vendors(found[1])
        return None

    @functools.cache
    def callback(name: str) -> Any:
        def call(*given: int) -> int:
            if _TEXTS.search(name):
                return ctypes.addressof(_NO_TEXT) if not re.match("cu[A-Z]", name) else _NOT_SUPPORTED
            answer = known.get(re.sub(r"_v\d$", "", name) if name not in known else name)
            if (answer and answer(given) is not NotImplemented) or (not answer and _MONITORS.match(name)):
                return 0
            context.unanswered(name)
            return _NVML_NOT_SUPPORTED if name.startswith("nvml") else _NOT_SUPPORTED

        return _Callback(call)

    def look_up(original: Any, library: Any, name: Any) -> Any:
        if not (vars(library).get("_is_virtual") and _FUNCTION.match(str(name))):
            return original(library, name)
        function = library._FuncPtr(ctypes.cast(callback(name), ctypes.c_void_p).value)
        function.__name__ = name
        return function

    def find(original: Any, name: str) -> Any:
        return f"lib{name}.so.1" if name in ("cuda", "nvidia-ml", "amdhip64") and is_vendors(name) else original(name)

    def exists(original: Any, path: Any) -> Any:
        return str(path).startswith(_AMD_FILES if device.is_amd else _NVIDIA_FILES) or original(path)

    patches.wrap(os.path, "exists", exists)
    patches.wrap(ctypes.CDLL, "__init__", load)
    patches.wrap(ctypes.CDLL, "__getitem__", look_up)
    patches.wrap(ctypes.util, "find_library", find)


def _answers_for(device: Device, count: int) -> dict[str, Answer]:
    attributes, (major, minor), memory = gpu_tools.attributes_of(device), device.capability, device.memory

    def attribute(given: tuple[int, ...]) -> object:
        value = attributes.get(ctypes.c_int(given[1]).value)
        return NotImplemented if value is None else _gives(0, "i", value)(given)

    def capability(first: int) -> Answer:
        return lambda given: [_gives(first + n, "i", part)(given) for n, part in enumerate((major, minor))]

    table: dict[str, Answer] = {
        "cuInit cudaSetDevice cudaDeviceSynchronize cudaGetLastError cudaProfilerStart cudaProfilerStop": len,
        "nvmlInit nvmlInitWithFlags nvmlShutdown hipInit": len,
        "cuDeviceGetCount cudaGetDeviceCount nvmlDeviceGetCount hipGetDeviceCount": _gives(0, "i", count),
        "cuDeviceGet cuCtxGetDevice cudaGetDevice hipGetDevice": _gives(0, "i", 0),
        "cuDriverGetVersion cudaDriverGetVersion cudaRuntimeGetVersion": _gives(0, "i", gpu_tools.CUDA_VERSION),
        "nvmlSystemGetCudaDriverVersion": _gives(0, "i", gpu_tools.CUDA_VERSION),
        "cuDeviceGetAttribute cudaDeviceGetAttribute": attribute,
        "cuDeviceComputeCapability": capability(0),
        "nvmlDeviceGetCudaComputeCapability": capability(1),
        "cuDeviceTotalMem": _gives(0, "Q", memory),
        "cuDeviceGetName": _says(0, device.driver_name),
        "nvmlDeviceGetName": _says(1, device.driver_name),
        "nvmlDeviceGetUUID": _says(1, gpu_tools.UUID),
        "nvmlSystemGetDriverVersion": _says(0, gpu_tools.DRIVER_VERSION),
        "nvmlDeviceGetHandleByIndex nvmlDeviceGetHandleByUUID": _gives(1, "Q", ctypes.addressof(_NO_TEXT)),
        "nvmlDeviceGetClockInfo nvmlDeviceGetMaxClockInfo": _gives(2, "i", gpu_tools.CLOCK_MHZ),
        "nvmlDeviceGetMemoryInfo": _gives(1, "3Q", memory, memory, 0),
        "nvmlDeviceGetMemoryInfo_v2": _gives(1, "5Q", 2, memory, 0, memory, 0),
    }
    return {name: answer for names, answer in table.items() for name in names.split()}


def _gives(argument: int, layout: str, *values: int) -> Answer:
    data = struct.pack(layout, *values)
    return lambda given: ctypes.memmove(given[argument], data, len(data))


def _says(argument: int, text: str) -> Answer:
    """The argument after the buffer is its size."""

    def answer(given: tuple[int, ...]) -> object:
        data = text.encode()[: max(0, ctypes.c_int(given[argument + 1]).value - 1)] + b"\0"
        return ctypes.memmove(given[argument], data, len(data))

    return answer


_NEEDS_DRIVER = re.compile(r"libcuda\.so\.1: cannot open|undefined symbol: cu[A-Z]")
_NO_DEVICE = 100


def provide_for(library: str, error: str, scratch: str) -> bool:
    """Returns whether loading is worth another try. It takes a C compiler, as Triton itself does on a GPU."""
    if not _NEEDS_DRIVER.search(error) or not (compiler := shutil.which("cc")):
        return False
    names = set(re.findall(rb"(?<=\0)cu[A-Z]\w+(?=\0)", names_in(library)))
    source = b"".join(b"int %s(void) { return %d; }\n" % (name, _NO_DEVICE) for name in names)
    stub = f"{tempfile.mkdtemp(dir=scratch)}/driver-stub"
    build = [compiler, "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-xc", "-", "-o", stub]
    if subprocess.run(build, input=source, capture_output=True).returncode:
        return False
    ctypes.CDLL(stub, mode=ctypes.RTLD_GLOBAL)
    return True
