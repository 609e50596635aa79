"""Leaves a gap where the script calls compiled GPU code, which cannot run here and whose kernels cannot be seen."""

import contextlib
import ctypes
import functools
import importlib.machinery
import inspect
import os
import re
import shutil
import subprocess
import tempfile
from collections.abc import Callable
from typing import Any

import torch

from shmemdoctor.examination.context import Context
from shmemdoctor.program.gpu_tools import holds_kernels, names_in
from shmemdoctor.source import sites
from shmemdoctor.source.syntax import UNRESOLVED, resolve
from shmemdoctor.system.monkeypatches import Monkeypatches
from shmemdoctor.tensors import marks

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
_TAKES_TENSORS = (b"libtorch", b"libc10", b"libcudart", b"libcuda.so", b"libamdhip", b"cuLaunchKernel")
_GPU_NAME = re.compile(r"cuda|gpu|rocm|(?<![a-z])hip", re.IGNORECASE)
_LAUNCHES = re.compile(r"LaunchKernel|LaunchCooperativeKernel|GraphLaunch")
NO_GPU = re.compile(
    r"NVIDIA driver|[Nn]o CUDA[ -](GPUs|capable)|not compiled with CUDA|'CUDA' backend|CUDA (error|driver)"
    r"|not linked with|cudaError|lib(cuda|cudart|amdhip64|torch_cuda|c10_cuda|nvidia-ml)\.so\S*: cannot open"
)
_NEEDS_DRIVER = re.compile(r"libcuda\.so\.1: cannot open|undefined symbol: cu[A-Z]")
_NO_DEVICE = 100


def watch_gpu_libraries(patches: Monkeypatches, context: Context) -> None:
    """Watches the Python libraries that launch kernels without torch."""
    for name, (library, *entries) in _ENTRIES.items():
        patches.when_imported(name, functools.partial(_watch, patches, context, library, entries))
    if hasattr(torch.cuda, "_compile_kernel"):
        _watch(patches, context, _COMPILE_KERNEL, ["_compile_kernel"], torch.cuda)


def _watch(patches: Monkeypatches, context: Context, library: str, entries: list[str], module: Any) -> None:
    def touched(original: Any = None, /, *arguments: Any, **options: Any) -> Any:
        message = f"the script uses {library}, whose kernels were not checked"
        site = context.sites.of(sites.user_frame(*_OWN_PACKAGES))
        context.gap("cuda-extension", message, site, _ADVICE.get(library, _SWITCH_OFF))
        return original and original(*arguments, **options)

    paths = [tuple(entry.split(".")) for entry in entries]
    if not paths or any(resolve(path, vars(module)) is UNRESOLVED for path in paths):
        touched()
        return
    for *owners, function in paths:
        patches.wrap(functools.reduce(getattr, owners, module), function, touched)


def report_call(context: Context, name: str) -> None:
    message = f"{name} is compiled GPU code, whose kernels were not checked"
    context.gap("cuda-extension", message, context.sites.here(), "replace the call with plain torch for this check")


def report_export(context: Context, tensor: Any) -> None:
    if marks.place_of(tensor) is not None:
        message = "a GPU tensor is exported through DLPack, and what is done with it cannot be seen"
        context.gap("cuda-extension", message, context.sites.here(), "use plain torch there for this check")


def watch_compiled_calls(patches: Monkeypatches, context: Context) -> None:
    """Watches the functions of extension modules, of libraries that ctypes loads, and of torch's own CUDA module."""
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
        if sites.is_machinery(caller.f_code.co_filename):
            return function
        if not (_LAUNCHES.search(str(name)) or holds_kernels(str(library._name))):
            return function
        # Reported when it is called: a library looks up all of its functions as it is imported.
        return _watched_pointer(function, functools.partial(report, f"{os.path.basename(str(library._name))}:{name}"))

    def load(original: Any, loader: Any, what: Any, *rest: Any, **options: Any) -> Any:
        try:
            return original(loader, what, *rest, **options)
        except (ImportError, OSError) as error:
            name, path = os.path.basename(str(getattr(what, "name", what))), str(getattr(what, "origin", what))
            if not context.device.is_amd and _provide_driver(path, str(error), context.plan.folder):
                with contextlib.suppress(ImportError, OSError):
                    return original(loader, what, *rest, **options)
            # Where this library would load, the script would use it.
            is_for_this_vendor = ("amdhip" in str(error)) == context.device.is_amd
            if NO_GPU.search(str(error)) and not str(error).startswith(f"{what}:") and is_for_this_vendor:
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


def _provide_driver(library: str, error: str, scratch: str) -> bool:
    """Lets a library that is linked to the CUDA driver load without one. Each call of the driver then fails.

    Returns whether loading is worth another try. It takes a C compiler, as Triton itself does on a GPU.
    """
    compiler = shutil.which("cc") if _NEEDS_DRIVER.search(error) else None
    if compiler is None:
        return False
    names = set(re.findall(rb"(?<=\0)cu[A-Z]\w+(?=\0)", names_in(library)))
    source = b"".join(b"int %s(void) { return %d; }\n" % (name, _NO_DEVICE) for name in names)
    stub = f"{tempfile.mkdtemp(dir=scratch)}/driver-stub"
    build = [compiler, "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-xc", "-", "-o", stub]
    if subprocess.run(build, input=source, capture_output=True).returncode:
        return False
    ctypes.CDLL(stub, mode=ctypes.RTLD_GLOBAL)
    return True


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
        is_setting_up = always and all(type(one) is str for one in values) and _is_importing()
        has_gpu_data = marks.first_place(marks.storages_in(values)) is not None or any(map(_is_gpu_address, values))
        if has_gpu_data or (always and not is_setting_up):
            on_call()
        try:
            return function(*args, **kwargs)
        except Exception as error:
            if NO_GPU.search(str(error)):
                on_call()
            raise

    return watched


def _is_importing() -> bool:
    """Tells whether an installed library is being imported, which may name some paths to its extension."""
    module = next((frame for frame in sites.frames() if frame.f_code.co_name == "<module>"), None)
    return bool(module and sites.is_installed(module.f_code.co_filename) and module.f_globals["__name__"] != "__main__")


def _is_gpu_address(value: Any) -> bool:
    return type(value) is int and any(0 <= value - storage.data_ptr() < storage.nbytes() for storage in marks.exposed)
