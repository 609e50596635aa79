"""Reaches into Triton's compiler, whose private parts differ between releases.

What the launcher hands to the compiler is caught as a `Request`, so that it can be compiled later and elsewhere.
"""

import contextlib
import copy
import functools
import inspect
import os
import re
import shutil
import sys
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
import triton
import triton.compiler
import triton.runtime.cache
from triton.runtime.autotuner import Autotuner

from shmemdoctor.languages.triton import triton2
from shmemdoctor.model import Device
from shmemdoctor.system.digests import digest
from shmemdoctor.system.monkeypatches import Monkeypatches

_SAMPLE = 1 << 18
_ELSEWHERE = ("TRITON_CACHE_MANAGER", "TRITON_REMOTE_CACHE_BACKEND", "TRITON_KERNEL_DUMP", "TRITON_KERNEL_OVERRIDE")
_COMPILER_PREFIXES = ("TRITON_", "MLIR_", "LLVM_", "NVPTX_", "AMDGCN_", "PTXAS_", "DISABLE_", "ENABLE_", "USE_")
_WITHOUT_EFFECT = ("TRITON_CACHE_DIR", "TRITON_HOME", "TRITON_PRINT_AUTOTUNING", "TRITON_CACHE_AUTOTUNING")
_bench = Autotuner._bench
TRITON_VERSION: str = triton.__version__
_compile = triton.compiler.compile


def do_without_rocm_linker() -> None:
    """Before 3.5, Triton wants ROCm's `ld.lld` to name its AMD backend and to link. No figure depends on linking."""
    with contextlib.suppress(ImportError, KeyError):
        from triton._C.libtriton import amd
        from triton.backends import backends

        backend: Any = backends["amd"].compiler
        if not hasattr(backend, "path_to_rocm_lld"):
            return
        try:
            backend.path_to_rocm_lld()
        except Exception:  # Triton raises the base class
            backend.hash = lambda self: str(self.target)
            backend.make_hsaco = staticmethod(
                lambda assembly, _, options: amd.assemble_amdgcn(assembly, options.arch, "")
            )


def use_folder(folder: str) -> None:
    """Moves Triton's cache, whatever a script has set through the environment or through `triton.knobs`."""
    for name in _ELSEWHERE:
        os.environ.pop(name, None)
    os.environ["TRITON_CACHE_DIR"] = folder
    if knobs := getattr(triton, "knobs", None):
        knobs.cache.dir = folder
        knobs.cache.manager_class = None


def skip_build_hash() -> None:
    """Triton hashes its own few hundred megabytes to key its cache, which here starts empty and is thrown away."""
    homes = ("runtime.cache", "runtime.autotuner", "runtime.jit", "compiler.compiler", "common.backend")
    for module in (sys.modules.get(f"triton.{home}") for home in homes):
        for name in ("triton_key", "version_key", "compute_core_version_key"):
            if hasattr(module, name):
                setattr(module, name, lambda: "unkeyed")


def skip_saving_ir(patches: Monkeypatches) -> None:
    """Printing the IR after each stage takes as long as some stages do."""
    put = triton.runtime.cache.FileCacheManager.put

    def put_text_only(self: Any, data: Any, *arguments: Any, **options: Any) -> Any:
        if isinstance(data, (str, bytes)):
            return put(self, data, *arguments, **options)
        return put(self, "", *arguments, **options) if "USE_IR_LOC" in os.environ else os.devnull  # that needs a file

    patches.set(triton.runtime.cache.FileCacheManager, "put", put_text_only)


def build_identity() -> str:
    """Tells apart two builds or edited copies of one version, but not two installs of one wheel, as in CI."""
    samples = [triton.__version__]
    for folder, subfolders, names in os.walk(Path(triton.__file__).parent):
        subfolders[:] = sorted(set(subfolders) - {"__pycache__", "include"})
        samples += [digest(os.fsencode(name) + _sample_of(Path(folder, name))) for name in sorted(names)]
    return digest(" ".join(samples))


def _sample_of(path: Path) -> bytes:
    """Returns a source file whole, and of a binary its size and its ends, which hold its build ID and its tables."""
    with path.open("rb") as file:
        size = path.stat().st_size
        if size <= 2 * _SAMPLE or path.suffix == ".py":
            return file.read()
        head = file.read(_SAMPLE)
        file.seek(-_SAMPLE, os.SEEK_END)
        return str(size).encode() + head + file.read()


def compiler_environment() -> str:
    """Returns the variables that can change what the compiler does."""
    names = (name for name in os.environ if name.startswith(_COMPILER_PREFIXES) and name not in _WITHOUT_EFFECT)
    settings = {name: os.environ[name] for name in names}
    if declared := getattr(sys.modules["triton.compiler.compiler"], "get_cache_invalidating_env_vars", None):
        settings.update(declared())
    tools = {name: _tool_identity(path) for name, path in settings.items() if name.endswith("_PATH")}
    return str(sorted({**settings, **tools}.items()))


def _tool_identity(path: str) -> str:
    """Identifies a tool by its content too, since another ptxas may be installed at the same path."""
    with contextlib.suppress(OSError):
        found = shutil.which(path) or path
        status = os.stat(found)
        return f"{path} {_digest_of(found, (status.st_ino, status.st_size, status.st_ctime_ns))}"
    return path


@functools.cache
def _digest_of(path: str, _version: object) -> str:
    return digest(_sample_of(Path(path)))


def has_custom_pipeline() -> bool:
    """Tells whether the script has hooked into the compiler, so that no key can describe what it will do."""
    runtime = getattr(getattr(triton, "knobs", None), "runtime", None)
    return getattr(runtime, "add_stages_inspection_hook", None) is not None


def is_swallowed(error: BaseException) -> bool:
    """Tells whether the autotuner skips a config for this error. Its source is read, since each release adds some."""
    handlers = " ".join(re.findall(r"^        except (.*):$", inspect.getsource(_bench), re.MULTILINE))
    caught = set(re.findall(r"\w+", handlers))
    return any(kind.__name__ in caught for kind in type(error).__mro__)


def arch_of(target: Any) -> str:
    return f"sm_{target.arch}" if isinstance(target.arch, int) else str(target.arch).partition(":")[0]


def current_arch() -> str:
    return arch_of(current_target())


def current_limit() -> int:
    """Returns the shared memory that Triton lets a block use. Triton 2.x has no use for it here."""
    if triton2.IS_ACTIVE:
        return 0
    driver = triton.runtime.driver.active
    return int(driver.utils.get_device_properties(driver.get_current_device())["max_shared_mem"])


def current_target() -> Any:
    if not triton2.IS_ACTIVE:
        return triton.runtime.driver.active.get_current_target()
    major, minor = torch.cuda.get_device_capability()
    return triton2.Target("hip" if torch.version.hip else "cuda", major * 10 + minor)


def target_of(device: Device) -> Any:
    backend, arch = ("hip", device.arch) if device.is_amd else ("cuda", int(device.arch.removeprefix("sm_")))
    if triton2.IS_ACTIVE:
        return triton2.Target(backend, arch)
    from triton.backends.compiler import GPUTarget

    return GPUTarget(backend, arch, device.warp_size)


@dataclass(frozen=True)
class Request:
    """Describes one kernel with its real specialization and options."""

    source: Any
    target: Any
    options: dict[str, Any]

    @property
    def function(self) -> Any:
        """Returns the JIT function, or None for a kernel that is given as a file of IR."""
        return getattr(self.source, "fn", None)

    @property
    def name(self) -> str:
        return str(getattr(self.function, "__name__", self.source))

    @property
    def constants(self) -> dict[str, Any]:
        """Returns the constexprs by name. `name.1` is an element of a tuple."""
        names = self.function.arg_names if self.function else ()
        constants = {}
        for key, value in getattr(self.source, "constants", {}).items():
            first, *rest = key if isinstance(key, tuple) else (key,)
            name = first if isinstance(first, str) else names[first]
            constants[".".join([name, *map(str, rest)])] = value.value if type(value).__name__ == "constexpr" else value
        return constants

    @property
    def argument_types(self) -> str:
        """Returns each argument's type and what is known of its alignment."""
        if self.function is None:
            with open(self.source, errors="replace") as file:
                return file.read()
        attributes = self.source.attrs
        # Before 3.3 this is an object whose repr holds its address.
        described = attributes.to_dict() if hasattr(attributes, "to_dict") else attributes
        return f"{type(self.source).__name__} {self.source.signature} {described}"

    @property
    def dtypes(self) -> tuple[str, ...]:
        """Returns the dtypes of its pointers and tensor descriptors, each once."""
        signature = str(list(getattr(self.source, "signature", {}).values()))
        return tuple(dict.fromkeys(re.findall(r"(?:\*k?|tensordesc<)(\w+)", signature)))

    def with_options(self, changes: dict[str, Any]) -> "Request":
        return replace(self, options={**self.options, **changes})

    def retargeted(self, target: Any) -> "Request":
        if triton2.IS_ACTIVE:
            return replace(self, target=target)
        chosen = {name: self.options[name] for name in ("num_warps", "num_stages")}
        return Request(self.source, target, {**default_options(target), **chosen})

    def unaligned(self) -> "Request":
        """Returns the request as if nothing were known of any argument's alignment."""
        source = copy.copy(self.source)
        attributes = source.attrs
        if isinstance(attributes, tuple):  # before 2.3
            source.attrs = attributes._replace(divisible_by_16=())  # type: ignore[attr-defined]
        else:
            source.attrs = type(attributes)()
        return replace(self, source=source)

    def retyped(self, names: Collection[str], old: str, new: str) -> "Request":
        source, arg_names = copy.copy(self.source), self.function.arg_names
        source.signature = {
            key: new if kind == old and (key if isinstance(key, str) else arg_names[key]) in names else kind
            for key, kind in source.signature.items()
        }
        return replace(self, source=source)

    def compile(self) -> Any:
        if triton2.IS_ACTIVE:
            return triton2.compile_with(_compile, self.source, self.target, dict(self.options))
        return _compile(self.source, target=self.target, options=dict(self.options))


def default_options(target: Any) -> dict[str, Any]:
    if triton2.IS_ACTIVE:
        return {"num_warps": 4, "num_stages": 3 if target.arch >= 75 else 2}
    return _parsed_options(target, {})


def _parsed_options(target: Any, options: dict[str, Any]) -> dict[str, Any]:
    return dict(vars(triton.compiler.make_backend(target).parse_options(options)))


def _request_of(source: Any, target: Any, options: Any, others: dict[str, Any]) -> Request:
    """Reads the arguments of `triton.compile`."""
    if triton2.IS_ACTIVE:
        source, parsed = triton2.source_and_options(source, options, others)
        return Request(source, current_target(), parsed)
    target = target or current_target()
    return Request(source, target, _parsed_options(target, dict(options or {})))


@contextlib.contextmanager
def intercept(handle: Callable[[Request], Any], wanted: Callable[[Any], bool] = lambda _: True) -> Iterator[None]:
    """While active, `triton.compile` returns what `handle` makes of each request for a `wanted` JIT function.

    If that is None, the request goes on to whatever compiled before.
    """
    before = triton.compiler.compile

    def compile_instead(src: Any, target: Any = None, options: Any = None, **others: Any) -> Any:
        function = src if hasattr(src, "arg_names") else getattr(src, "fn", None)  # before 2.3 it comes bare
        kernel = handle(_request_of(src, target, options, others)) if wanted(function) else None
        if kernel is not None:
            return kernel
        given = {name: value for name, value in (("target", target), ("options", options)) if value is not None}
        return before(src, **given, **others)

    with Monkeypatches() as patches:
        for home in (triton, triton.compiler, sys.modules["triton.compiler.compiler"]):
            patches.set(home, "compile", compile_instead)
        yield
