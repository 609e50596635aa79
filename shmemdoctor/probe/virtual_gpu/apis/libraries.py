"""Answers the Python libraries that reach the GPU without torch, or leaves a gap where they touch it."""

import functools
import importlib.machinery
import re
import sys
import types
from collections.abc import Callable
from typing import Any

import torch

from shmemdoctor.examination.context import Context
from shmemdoctor.hooks.monkeypatches import Monkeypatches
from shmemdoctor.model import Device
from shmemdoctor.probe.program import answers
from shmemdoctor.source import sites
from shmemdoctor.source.syntax import UNRESOLVED, resolve

_BINDINGS = ("cuda.bindings.driver", "cuda.bindings.runtime", "cuda.cuda", "cuda.cudart")
_OF_TORCHS_RUNTIME = ("cudaProfilerStart", "cudaProfilerStop", "cudaHostRegister", "cudaHostUnregister")
_NEEDS_A_GPU = re.compile(r"(cu|cuda)(?!GetError|RuntimeGetVersion)[A-Z]")
# Each module, with what every use of the GPU goes through. If that has moved, importing the module is the touch.
_ENTRIES = {
    "cupy_backends.cuda.api.runtime": ("CuPy", "CUDARuntimeError.__init__"),
    "cupy_backends.cuda.api.driver": ("CuPy", "CUDADriverError.__init__"),
    "numba.cuda.cudadrv.driver": ("Numba", "Driver.ensure_initialized"),
    "numba.cuda.dispatcher": ("Numba", "CUDADispatcher.call"),
    "jax._src.pallas.pallas_call": ("Pallas", "pallas_call"),
    "jax._src.pallas.core": ("Pallas", "core_map"),
    "pycuda.driver": ("PyCUDA",),
    "jax_plugins.xla_cuda12": ("JAX",),
    "jax_plugins.xla_cuda13": ("JAX",),
}
_OWN_PACKAGES = ("cupy", "cupyx", "cupy_backends", "numba", "jax", "jax_plugins", "pycuda")
_SWITCH_OFF = "switch it off for this check"
_INSPECT = f"{_SWITCH_OFF}, and give its CUDA C++ source to `shmemdoctor inspect`"
_COMPILE_KERNEL = "torch.cuda._compile_kernel"
_ADVICE = dict.fromkeys(("CuPy", "PyCUDA", _COMPILE_KERNEL), _INSPECT)


def install(patches: Monkeypatches, context: Context) -> None:
    for name in _BINDINGS if not context.device.is_amd else ():
        patches.when_imported(name, functools.partial(_answer_bindings, patches, context))
    for name, (library, *entries) in _ENTRIES.items():
        patches.when_imported(name, functools.partial(_watch, patches, context, library, entries))
    if hasattr(torch.cuda, "_compile_kernel"):
        _watch(patches, context, _COMPILE_KERNEL, ["_compile_kernel"], torch.cuda)
    calls = dict.fromkeys(_OF_TORCHS_RUNTIME, lambda *_: 0) | {
        "cudaMemGetInfo": lambda *_: (context.device.memory,) * 2
    }
    runtime = _Answered(_context=context, _name="cudart()", cudaError=types.SimpleNamespace(success=0), **calls)
    patches.set(torch.cuda, "cudart", lambda: runtime)
    if context.device.is_amd:
        sys.modules["amdsmi"] = _amdsmi(context)


def _watch(patches: Monkeypatches, context: Context, library: str, entries: list[str], module: Any) -> None:
    def touched(original: Any = None, /, *arguments: Any, **options: Any) -> Any:
        message = f"the script uses {library}, whose kernels were not checked"
        context.gap("cuda-extension", message, context.sites.of(_user_frame()), _ADVICE.get(library, _SWITCH_OFF))
        return original and original(*arguments, **options)

    paths = [tuple(entry.split(".")) for entry in entries]
    if not paths or any(resolve(path, vars(module)) is UNRESOLVED for path in paths):
        touched()
        return
    for *owners, function in paths:
        patches.wrap(functools.reduce(getattr, owners, module), function, touched)


def _user_frame() -> types.FrameType | None:
    return sites.user_frame_outside(lambda one: str(one.f_globals.get("__name__")).partition(".")[0] in _OWN_PACKAGES)


class _Answered(types.SimpleNamespace):
    """Has the fields that are known. Asking for another leaves a gap."""

    def __getattr__(self, name: str) -> Any:
        if not name.startswith("_"):
            self._context.unanswered(f"{self._name}.{name}")
        raise AttributeError(name)


def _answer_bindings(patches: Monkeypatches, context: Context, module: Any) -> None:
    success, known = (getattr(module, "CUresult", None) or module.cudaError_t)(0), _answers_of(context, module)

    def call(name: str, original: Any, *arguments: Any, **options: Any) -> Any:
        if name in known and None not in (values := known[name](*arguments, *options.values())):
            return success, *values
        context.unanswered(name)
        return original(*arguments, **options)

    for name, function in list(vars(module).items()):
        if _NEEDS_A_GPU.match(name) and callable(function) and not isinstance(function, type):
            patches.wrap(module, name, functools.partial(call, name))


def _answers_of(context: Context, module: Any) -> dict[str, Callable[..., tuple[Any, ...]]]:
    device, attributes = context.device, answers.attributes_of(context.device)
    properties = _Answered(_context=context, _name="cudaDeviceProp", **_properties(device))
    table: dict[str, Callable[..., tuple[Any, ...]]] = {
        "cuInit cudaSetDevice cudaDeviceSynchronize cudaProfilerStart cudaProfilerStop": lambda *_: (),
        "cuDeviceGetCount cudaGetDeviceCount": lambda: (context.gpus,),
        "cudaGetDevice": lambda: (0,),
        "cuDeviceGet cuCtxGetDevice": lambda *_: (module.CUdevice(0),),
        "cuDriverGetVersion cudaDriverGetVersion": lambda: (answers.CUDA_VERSION,),
        "cuDeviceGetAttribute cudaDeviceGetAttribute": lambda which, _: (attributes.get(int(which)),),
        "cuDeviceGetName": lambda size, _: (device.driver_name.encode().ljust(size, b"\0")[:size],),
        "cuDeviceTotalMem": lambda _: (device.memory,),
        "cudaMemGetInfo cuMemGetInfo": lambda: (device.memory, device.memory),
        "cudaGetDeviceProperties": lambda _: (properties,),
    }
    return {name: answer for names, answer in table.items() for name in names.split()}


def _properties(device: Device) -> dict[str, Any]:
    numbers = {"maxThreadsPerBlock": 1, "sharedMemPerBlock": 8, "warpSize": 10, "regsPerBlock": 12, "major": 75}
    numbers |= {"multiProcessorCount": 16, "maxThreadsPerMultiProcessor": 39, "minor": 76, "regsPerMultiprocessor": 82}
    numbers |= {"sharedMemPerMultiprocessor": 81, "sharedMemPerBlockOptin": 97, "maxBlocksPerMultiProcessor": 106}
    known = {name: answers.attributes_of(device)[number] for name, number in numbers.items()}
    return {**known, "name": device.driver_name.encode(), "totalGlobalMem": device.memory}


def _amdsmi(context: Context) -> types.ModuleType:
    device, module = context.device, types.ModuleType("amdsmi")
    error = type("AmdSmiException", (Exception,), {})
    asic = {"market_name": device.driver_name, "target_graphics_version": device.arch, "device_id": "0x0"}
    known: dict[str, Any] = {"init": None, "shut_down": None, "get_gpu_asic_info": asic}
    known["get_processor_handles"] = list(range(context.gpus))
    known |= {"get_gpu_device_uuid": answers.UUID, "get_gpu_memory_total": device.memory}

    def member(name: str) -> Any:
        def call(*_: Any, **__: Any) -> Any:
            if (short := name.removeprefix("amdsmi_")) in known:
                return known[short]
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
