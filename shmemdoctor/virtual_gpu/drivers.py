"""Answers a script that asks the GPU's driver itself: through ctypes, as pynvml does, or through Python bindings."""

import ctypes
import ctypes.util
import functools
import importlib.machinery
import os
import re
import struct
import sys
import types
from collections.abc import Callable
from typing import Any

import torch

from shmemdoctor.examination.context import Context
from shmemdoctor.model import Device
from shmemdoctor.program import gpu_tools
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
_Answer = Callable[[tuple[int, ...]], object]
_BINDINGS = ("cuda.bindings.driver", "cuda.bindings.runtime", "cuda.cuda", "cuda.cudart")
_OF_TORCHS_RUNTIME = ("cudaProfilerStart", "cudaProfilerStop", "cudaHostRegister", "cudaHostUnregister")
_NEEDS_A_GPU = re.compile(r"(cu|cuda)(?!GetError|RuntimeGetVersion)[A-Z]")
# The fields of `cudaDeviceProp`, each with its number as an attribute.
_PROPERTIES = {
    "maxThreadsPerBlock": 1,
    "sharedMemPerBlock": 8,
    "warpSize": 10,
    "regsPerBlock": 12,
    "multiProcessorCount": 16,
    "maxThreadsPerMultiProcessor": 39,
    "major": 75,
    "minor": 76,
    "sharedMemPerMultiprocessor": 81,
    "regsPerMultiprocessor": 82,
    "sharedMemPerBlockOptin": 97,
    "maxBlocksPerMultiProcessor": 106,
}


def answer_through_ctypes(patches: Monkeypatches, context: Context) -> None:
    device, known = context.device, _answers_in_memory(context.device, context.gpus)

    def is_vendors(library: str) -> bool:
        return (library == "amdhip64") == device.is_amd

    def load(original: Any, library: Any, name: Any, *rest: Any, **options: Any) -> None:
        found = _LIBRARY.match(os.path.basename(os.fsdecode(name or "")))
        if found is None:
            original(library, name, *rest, **options)
            return
        kind = found[1]
        if not is_vendors(kind) and kind != "cudart":
            raise OSError(f"{name}: cannot open shared object file: No such file or directory")
        if kind == "cuda" and any(one.f_globals.get("__name__", "").startswith("cuda.") for one in sites.frames()):
            context.unanswered("a call of the CUDA driver from compiled code")
        try:
            # Other libraries may need the runtime's symbols, and loading it touches no GPU.
            original(library, name if kind in ("cudart", "amdhip64") else None, *rest, **options)
        except OSError:
            if not is_vendors(kind) or os.sep in os.fsdecode(name):
                raise
            original(library, None)
        library._name, library._is_virtual = name, is_vendors(kind)

    @functools.cache
    def callback(name: str) -> Any:
        def call(*given: int) -> int:
            if _TEXTS.search(name):
                return ctypes.addressof(_NO_TEXT) if not re.match("cu[A-Z]", name) else _NOT_SUPPORTED
            answer = known.get(name) or known.get(re.sub(r"_v\d$", "", name))
            is_answered = answer(given) is not NotImplemented if answer else _MONITORS.match(name)
            if is_answered:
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


def _answers_in_memory(device: Device, count: int) -> dict[str, _Answer]:
    """A C function writes its answer where an argument points. Those that have nothing to say get `len`."""
    attributes, memory = gpu_tools.attributes_of(device), device.memory

    def attribute(given: tuple[int, ...]) -> object:
        value = attributes.get(ctypes.c_int(given[1]).value)
        return NotImplemented if value is None else _gives(0, "i", value)(given)

    def capability(first: int) -> _Answer:
        return lambda given: [_gives(first + n, "i", part)(given) for n, part in enumerate(device.capability)]

    table: dict[str, _Answer] = {
        "cuInit cudaSetDevice cudaDeviceSynchronize cudaGetLastError cudaProfilerStart cudaProfilerStop": len,
        "nvmlInit nvmlInitWithFlags nvmlShutdown hipInit": len,
        "nvmlSystemGetConfComputeState nvmlSystemGetConfComputeSettings": len,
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


def _gives(argument: int, layout: str, *values: int) -> _Answer:
    data = struct.pack(layout, *values)
    return lambda given: ctypes.memmove(given[argument], data, len(data))


def _says(argument: int, text: str) -> _Answer:
    """The argument after the buffer is its size."""

    def answer(given: tuple[int, ...]) -> object:
        data = text.encode()[: max(0, ctypes.c_int(given[argument + 1]).value - 1)] + b"\0"
        return ctypes.memmove(given[argument], data, len(data))

    return answer


def answer_through_bindings(patches: Monkeypatches, context: Context) -> None:
    """Stands in for cuda-python, amdsmi and `torch.cuda.cudart()`."""
    calls: dict[str, Callable[..., object]] = dict.fromkeys(_OF_TORCHS_RUNTIME, lambda *_: 0)
    calls["cudaMemGetInfo"] = lambda *_: (context.device.memory,) * 2
    runtime = _Answered(_context=context, _name="cudart()", cudaError=types.SimpleNamespace(success=0), **calls)
    patches.set(torch.cuda, "cudart", lambda: runtime)
    if context.device.is_amd:
        sys.modules["amdsmi"] = _amdsmi(context)
        return
    for name in _BINDINGS:
        patches.when_imported(name, functools.partial(_answer_bindings, patches, context))


class _Answered(types.SimpleNamespace):
    """Has the fields that are known. Asking for another leaves a gap."""

    def __getattr__(self, name: str) -> Any:
        if not name.startswith("_"):
            self._context.unanswered(f"{self._name}.{name}")
        raise AttributeError(name)


def _answer_bindings(patches: Monkeypatches, context: Context, module: Any) -> None:
    success = (getattr(module, "CUresult", None) or module.cudaError_t)(0)
    known = _answers_in_python(context, module)

    def call(name: str, original: Any, *arguments: Any, **options: Any) -> Any:
        values = known[name](*arguments, *options.values()) if name in known else None
        if values is not None and None not in values:
            return success, *values
        context.unanswered(name)
        return original(*arguments, **options)

    for name, function in list(vars(module).items()):
        if _NEEDS_A_GPU.match(name) and callable(function) and not isinstance(function, type):
            patches.wrap(module, name, functools.partial(call, name))


def _answers_in_python(context: Context, module: Any) -> dict[str, Callable[..., tuple[Any, ...]]]:
    device, attributes = context.device, gpu_tools.attributes_of(context.device)
    fields = {name: attributes[number] for name, number in _PROPERTIES.items()}
    whole = {"name": device.driver_name.encode(), "totalGlobalMem": device.memory}
    properties = _Answered(_context=context, _name="cudaDeviceProp", **fields, **whole)
    table: dict[str, Callable[..., tuple[Any, ...]]] = {
        "cuInit cudaSetDevice cudaDeviceSynchronize cudaProfilerStart cudaProfilerStop": lambda *_: (),
        "cuDeviceGetCount cudaGetDeviceCount": lambda: (context.gpus,),
        "cudaGetDevice": lambda: (0,),
        "cuDeviceGet cuCtxGetDevice": lambda *_: (module.CUdevice(0),),
        "cuDriverGetVersion cudaDriverGetVersion": lambda: (gpu_tools.CUDA_VERSION,),
        "cuDeviceGetAttribute cudaDeviceGetAttribute": lambda which, _: (attributes.get(int(which)),),
        "cuDeviceGetName": lambda size, _: (device.driver_name.encode().ljust(size, b"\0")[:size],),
        "cuDeviceTotalMem": lambda _: (device.memory,),
        "cudaMemGetInfo cuMemGetInfo": lambda: (device.memory, device.memory),
        "cudaGetDeviceProperties": lambda _: (properties,),
    }
    return {name: answer for names, answer in table.items() for name in names.split()}


def _amdsmi(context: Context) -> types.ModuleType:
    device, module = context.device, types.ModuleType("amdsmi")
    error = type("AmdSmiException", (Exception,), {})
    asic = {"market_name": device.driver_name, "target_graphics_version": device.arch, "device_id": "0x0"}
    known = {
        "amdsmi_init": None,
        "amdsmi_shut_down": None,
        "amdsmi_get_gpu_asic_info": asic,
        "amdsmi_get_processor_handles": list(range(context.gpus)),
        "amdsmi_get_gpu_device_uuid": gpu_tools.UUID,
        "amdsmi_get_gpu_memory_total": device.memory,
    }

    def member(name: str) -> Any:
        def call(*_: Any, **__: Any) -> Any:
            if name in known:
                return known[name]
            context.unanswered(name)
            raise error(f"{name} needs a real GPU")

        if name.startswith("amdsmi_"):
            return call
        if name.startswith("AmdSmi"):  # an exception, or an enumeration whose members only those functions take
            return error if name.endswith("Exception") else _Members()
        raise AttributeError(name)

    vars(module).update(__getattr__=member, __spec__=importlib.machinery.ModuleSpec("amdsmi", None))
    return module


class _Members:
    def __getattr__(self, name: str) -> str:
        return name
