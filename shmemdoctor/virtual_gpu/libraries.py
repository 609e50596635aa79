"""Answers the Python libraries that reach the GPU without torch, or leaves a gap where they touch it.

Compiled CUDA code cannot run here, and its kernels cannot be seen: a call into it leaves a gap.
"""

import contextlib
import ctypes
import functools
import importlib.machinery
import inspect
import os
import re
import sys
import types
from collections.abc import Callable
from typing import Any

import torch

from shmemdoctor.examination.context import Context
from shmemdoctor.model import Device
from shmemdoctor.program import gpu_tools
from shmemdoctor.program.gpu_tools import holds_kernels, names_in
from shmemdoctor.source import sites
from shmemdoctor.source.syntax import UNRESOLVED, resolve
from shmemdoctor.system.monkeypatches import Monkeypatches
from shmemdoctor.tensors import marks
from shmemdoctor.virtual_gpu import drivers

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


def install_libraries(patches: Monkeypatches, context: Context) -> None:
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
    device, attributes = context.device, gpu_tools.attributes_of(context.device)
    properties = _Answered(_context=context, _name="cudaDeviceProp", **_properties(device))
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


def _properties(device: Device) -> dict[str, Any]:
    numbers = {"maxThreadsPerBlock": 1, "sharedMemPerBlock": 8, "warpSize": 10, "regsPerBlock": 12, "major": 75}
    numbers |= {"multiProcessorCount": 16, "maxThreadsPerMultiProcessor": 39, "minor": 76, "regsPerMultiprocessor": 82}
    numbers |= {"sharedMemPerMultiprocessor": 81, "sharedMemPerBlockOptin": 97, "maxBlocksPerMultiProcessor": 106}
    known = {name: gpu_tools.attributes_of(device)[number] for name, number in numbers.items()}
    return {**known, "name": device.driver_name.encode(), "totalGlobalMem": device.memory}


def _amdsmi(context: Context) -> types.ModuleType:
    device, module = context.device, types.ModuleType("amdsmi")
    error = type("AmdSmiException", (Exception,), {})
    asic = {"market_name": device.driver_name, "target_graphics_version": device.arch, "device_id": "0x0"}
    known: dict[str, Any] = {"init": None, "shut_down": None, "get_gpu_asic_info": asic}
    known["get_processor_handles"] = list(range(context.gpus))
    known |= {"get_gpu_device_uuid": gpu_tools.UUID, "get_gpu_memory_total": device.memory}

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


_TAKES_TENSORS = (b"libtorch", b"libc10", b"libcudart", b"libcuda.so", b"libamdhip", b"cuLaunchKernel")
_GPU_NAME = re.compile(r"cuda|gpu|rocm|(?<![a-z])hip", re.IGNORECASE)
_LAUNCHES = re.compile(r"LaunchKernel|LaunchCooperativeKernel|GraphLaunch")
NO_GPU = re.compile(
    r"NVIDIA driver|[Nn]o CUDA[ -](GPUs|capable)|not compiled with CUDA|'CUDA' backend|CUDA (error|driver)"
    r"|not linked with|cudaError|lib(cuda|cudart|amdhip64|torch_cuda|c10_cuda|nvidia-ml)\.so\S*: cannot open"
)


def report_call(context: Context, name: str) -> None:
    message = f"{name} is compiled GPU code, whose kernels were not checked"
    context.gap("cuda-extension", message, context.sites.here(), "replace the call with plain torch for this check")


def report_export(context: Context, tensor: Any) -> None:
    if marks.place_of(tensor) is not None:
        message = "a GPU tensor is exported through DLPack, and what is done with it cannot be seen"
        context.gap("cuda-extension", message, context.sites.here(), "use plain torch there for this check")


def install(patches: Monkeypatches, context: Context) -> None:
    report = functools.partial(report_call, context)

    def execute(original: Any, loader: Any, module: Any) -> None:
        original(loader, module)
        if sites.is_machinery(loader.path):
            return
        always = holds_kernels(loader.path)
        names = names_in(loader.path)
        if always or _GPU_NAME.search(module.__name__) or any(marker in names for marker in _TAKES_TENSORS):
            for name, member in list(vars(module).items()):
                if _is_compiled_function(member) and not name.startswith("__"):
                    on_call = functools.partial(report, f"{module.__name__}.{name}")
                    setattr(module, name, _watched(member, on_call, always=always or bool(_LAUNCHES.search(name))))
                elif always and inspect.isclass(member) and member.__module__ == module.__name__:
                    _watch_methods(member, report)

    def look_up(original: Any, library: Any, name: Any) -> Any:
        caller = next(frame for frame in sites.frames() if "ctypes" not in frame.f_code.co_filename)
        function = original(library, name)
        if sites.is_machinery(caller.f_code.co_filename) or not (
            _LAUNCHES.search(str(name)) or holds_kernels(str(library._name))
        ):
            return function
        # Reported when it is called: a library looks up all of its functions as it is imported.
        return _watched_pointer(function, functools.partial(report, f"{os.path.basename(str(library._name))}:{name}"))

    def load(original: Any, loader: Any, what: Any, *rest: Any, **options: Any) -> Any:
        try:
            return original(loader, what, *rest, **options)
        except (ImportError, OSError) as error:
            name, path = os.path.basename(str(getattr(what, "name", what))), str(getattr(what, "origin", what))
            if not context.device.is_amd and drivers.provide_for(path, str(error), context.plan.folder):
                with contextlib.suppress(ImportError, OSError):
                    return original(loader, what, *rest, **options)
            # Where this library would load, the script would use it.
            if NO_GPU.search(str(error)) and not str(error).startswith(f"{what}:") and _is_for(context, str(error)):
                context.unanswered(f"loading {name}")
            raise

    def export(original: Any, tensor: Any, **options: Any) -> Any:
        report_export(context, tensor)
        return original(tensor, **options)

    patches.wrap(torch, "to_dlpack", export)
    patches.wrap(torch.utils.dlpack, "to_dlpack", export)
    patches.wrap(importlib.machinery.ExtensionFileLoader, "exec_module", execute)
    patches.wrap(importlib.machinery.ExtensionFileLoader, "create_module", load)
    patches.wrap(ctypes.CDLL, "__init__", load)
    patches.wrap(ctypes.CDLL, "__getitem__", look_up)
    for name, function in list(vars(torch._C).items()):
        if name.startswith("_cuda_") and inspect.isbuiltin(function):
            patches.set(torch._C, name, _watched(function, functools.partial(context.unanswered, f"torch._C.{name}")))


def _is_compiled_function(member: Any) -> bool:
    return inspect.isbuiltin(member) or type(member).__name__.endswith(("cython_function_or_method", "nb_func"))


def _is_for(context: Context, error: str) -> bool:
    return ("amdhip" in error) == context.device.is_amd


def _watched_pointer(function: Any, on_call: Callable[[], None]) -> Any:
    """The result is still a function pointer, which takes `argtypes` and `restype`."""
    kind: Any = type(function)

    def call(pointer: Any, *args: Any) -> Any:
        if args:  # without any, it asks for a version or the like
            on_call()
        return kind.__call__(pointer, *args)

    members = {"_flags_": kind._flags_, "_restype_": kind._restype_, "__call__": call}
    watched = type(kind)(kind.__name__, (kind,), members)(ctypes.cast(function, ctypes.c_void_p).value)
    vars(watched).update(vars(function))
    return watched


def _watch_methods(kind: Any, report: Callable[[str], None]) -> None:
    for name, method in list(vars(kind).items()):
        if type(method).__name__ == "instancemethod":  # pybind11's
            setattr(kind, name, _watched(method, functools.partial(report, f"{kind.__name__}.{name}"), always=False))


def _watched(function: Any, on_call: Callable[[], None], *, always: bool = False) -> Any:
    @functools.wraps(function)
    def watched(*args: Any, **kwargs: Any) -> Any:
        values = (*args, *kwargs.values())
        if always or marks.first_place(marks.storages_in(values)) is not None or any(map(_is_gpu_address, values)):
            on_call()
        try:
            return function(*args, **kwargs)
        except Exception as error:
            if NO_GPU.search(str(error)):
                on_call()
            raise

    return watched


def _is_gpu_address(value: Any) -> bool:
    return type(value) is int and any(0 <= value - storage.data_ptr() < storage.nbytes() for storage in marks.exposed)
