"""Reads each kernel's footprint from what the DSL has traced and compiled in the script's own process.

The DSL's compiler gives a module of host code with the kernels' binary in it, or an error. Its pipeline of passes is
the slow part, so what that makes of a module is kept in the footprint cache.
"""

import base64
import functools
import inspect
import io
import math
import re
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

from shmemdoctor.errors import without_colours
from shmemdoctor.languages.common import cache_key
from shmemdoctor.languages.cute import internals
from shmemdoctor.languages.interface import Compilation, Goal, LaunchSink
from shmemdoctor.model import Device, Dispatch, Footprint, Problem, Resource, Setting
from shmemdoctor.model.footprint import SharedMode
from shmemdoctor.source.sites import Sites
from shmemdoctor.store.paths import module_of
from shmemdoctor.system import cuobjdump
from shmemdoctor.system.digests import digest

_BINARY = re.compile(r'@kernels_binary\("([^"]*)"')
_ESCAPE = re.compile(rb"\\([0-9A-F]{2}|\\)")
# A launch fills in a cudaLaunchConfig_t, whose field 2 is dynamicSmemBytes, and then names its kernel.
_LAUNCH_STEP = re.compile(
    r"(?P<constant>%\w+) = llvm\.mlir\.constant\((?P<value>\d+) : i64\)"
    r"|(?P<field>%\w+) = llvm\.getelementptr %\w+\[0, 2\] .*struct<\(array<3 x i32>, array<3 x i32>, i64,"
    r"|llvm\.store (?P<stored>%\w+), (?P<target>%\w+) : i64"
    r'|llvm\.mlir\.addressof @"?kernels_(?P<symbol>[^\s"]+)'
    r"|(?P<launch>llvm\.call @_cudaLaunchKernel)"
)
# The text of this complaint always stays, but the code that prints it is folded away where the launch asks for enough.
_UNDERSIZED = re.compile(r"""@(\w+)\("[^"]*shared memory usage in '@kernels::@(\S+?)' may exceed""")
_ALLOCATOR_OVERFLOW = re.compile(
    r"(?P<message>'[\w.]+' op Allocated smem size in bytes (?P<size>\d+) exceeds[^\n]*)"
    r".*?failed to lower shared memory allocation in kernel: (?P<symbol>\S+)",
    re.DOTALL,
)
_STATIC_OVERFLOW = re.compile(
    r"(?P<message>Entry function '(?P<symbol>\S+)' uses too much shared data \((?P<size>0x\w+) bytes[^)]*\))"
)
_NO_PASSES = "builtin.module()"
# No key covers a file that the passes read, and the script expects the files and the remarks that they write.
_NAMES_FILE = re.compile(r"/|link-libraries|-path\b")


@dataclass
class BuiltKernel(Compilation):
    """A kernel needs its launch's dynamic shared memory, and the static that its binary declares."""

    symbol: str
    binary: bytes
    dynamic: int
    threads: int | None
    shared_mode: SharedMode
    device: Device

    @functools.cached_property
    def key(self) -> str:  # type: ignore[override]
        return cache_key(
            self.symbol, digest(self.binary), self.dynamic, self.threads, self.shared_mode, self.device.arch
        )

    def measure(self, goal: Goal, scratch: str) -> Footprint:
        usage = next((one for one in cuobjdump.usage_of(self.binary, scratch) if one.name == self.symbol), None)
        if usage is None:
            return Footprint(problem=Problem("fault", "cuobjdump could not read the kernel's static shared memory"))
        return Footprint(
            self.dynamic + usage.static_shared(self.device.capability[0]),
            threads=self.threads,
            measured="binary" if goal == "binary" else "allocation",
            registers=usage.registers,
            spills=usage.stack,
            shared_mode=self.shared_mode,
        )


@dataclass
class UnbuiltKernel(Compilation):
    """There is no binary to read: `footprint` holds the figure of the compiler's error, or why there is none."""

    symbol: str
    site: str
    footprint: Footprint

    @functools.cached_property
    def key(self) -> str:  # type: ignore[override]
        return cache_key(self.symbol, self.site, self.footprint)

    def measure(self, goal: Goal, scratch: str) -> Footprint:
        return self.footprint


class LoweredModule(NamedTuple):
    binary: bytes
    dynamic: dict[str, int | None]
    """Each kernel is launched with this much dynamic shared memory. None is a size that the host works out."""
    undersized: frozenset[str]
    """These kernels may allocate more than their launch asks for."""


class CompilerRefusal(NamedTuple):
    size: int
    message: str


def read_module(text: str) -> LoweredModule:
    dynamic: dict[str, int | None] = {}
    for function in text.split("llvm.func ")[1:]:
        for symbol, size in _launches_in(function):
            earlier = dynamic.get(symbol, 0)  # an unrolled loop launches one kernel several times
            dynamic[symbol] = None if size is None or earlier is None else max(size, earlier)
    found = _BINARY.search(text)
    escaped = found[1].encode() if found else b""
    binary = _ESCAPE.sub(lambda code: code[1] if code[1] == b"\\" else bytes.fromhex(code[1].decode()), escaped)
    undersized = frozenset(symbol for name, symbol in _UNDERSIZED.findall(text) if f"addressof @{name} " in text)
    return LoweredModule(binary, dynamic, undersized)


def _launches_in(function: str) -> list[tuple[str, int | None]]:
    constants: dict[str, int] = {}
    launches, field, symbol, size = [], None, "", None
    for step in _LAUNCH_STEP.finditer(function):
        if step["constant"]:
            constants[step["constant"]] = int(step["value"])
        elif step["field"]:
            field = step["field"]
        elif step["stored"] and step["target"] == field:
            size = constants.get(step["stored"])
        elif step["symbol"]:
            symbol = step["symbol"]
        elif step["launch"]:
            launches.append((symbol, size))
            field, symbol, size = None, "", None
    return launches


def overflows_in(error: Exception) -> dict[str, CompilerRefusal]:
    """Returns the kernels that the compiler has refused for their shared memory."""
    text = without_colours(f"{getattr(error, 'raw_error', '')}\n{getattr(error, 'ptxas_error', '')}")
    found = (*_ALLOCATOR_OVERFLOW.finditer(text), *_STATIC_OVERFLOW.finditer(text))
    return {one["symbol"]: CompilerRefusal(int(one["size"], 0), one["message"]) for one in found}


def summary_of(error: Exception) -> str:
    lines = [line.strip() for line in without_colours(str(error)).splitlines() if line.strip()]
    telling = [line for line in lines if line.lower().startswith("error")] or lines[:1] or [""]
    return f"{type(error).__name__}: {telling[-1]:.300}"


@dataclass
class _Passes(Compilation):
    """Runs the DSL's pipeline of passes. The footprint's `code` is the lowered module."""

    key: str
    compiler: Any
    module: Any
    run: Callable[[], object]
    only_goal: ClassVar[Goal] = "code"
    slowness: ClassVar[int] = 5

    def measure(self, goal: Goal, scratch: str) -> Footprint:
        self.compiler._post_compile_hook = None  # it depends on the call's arguments, so the script's process runs it
        try:
            self.run()
        except Exception as error:
            return Footprint(problem=Problem("error", type(error).__name__))
        written = io.BytesIO()
        self.module.operation.write_bytecode(written)
        return Footprint(code=base64.b64encode(zlib.compress(written.getvalue(), 1)).decode())


def run_passes(sink: LaunchSink, dsl: Any, original: Any, module: Any, pipeline: str, *rest: Any, **given: Any) -> Any:
    """Stands in for `Compiler.compile`, which lowers `module` in place."""

    def run(passes: str = pipeline) -> Any:
        return original(module, passes, *rest, **given)

    if _NAMES_FILE.search(pipeline) or given.get("remark_output") or given.get("collect_compiler_diagnostics"):
        return run()
    with sink.blame():
        # The DSL's hash covers the module, its own files, its variables and the options. The pipeline has the target.
        key = cache_key(dsl.get_module_hash(module, ""), pipeline, rest, given)
        if code := sink.footprint(_Passes(key, dsl.compiler_provider, module, run), "allocation").code:
            _replace(module, type(module).parse(zlib.decompress(base64.b64decode(code)), module.context))
    return run(_NO_PASSES) if code else run()  # the script needs the error itself


def _replace(module: Any, lowered: Any) -> None:
    for operation in list(module.body.operations):
        operation.erase()
    for operation in list(lowered.body.operations):
        module.body.append(operation)
    old, new = module.operation.attributes, lowered.operation.attributes
    for name in [old[index].name for index in range(len(old))]:
        del old[name]
    for index in range(len(new)):
        old[new[index].name] = new[index].attr


@dataclass(frozen=True)
class TracedKernel:
    """Describes one `kernel(...).launch(...)` as the DSL traces it."""

    name: str
    symbol: str
    """The compiler knows it by this name."""
    site: str
    definition: str
    module: str
    setting: Setting
    dtypes: tuple[str, ...]
    dispatch: Dispatch
    threads: int | None
    shared_mode: SharedMode


def name_of(function: Any) -> str:
    """Libraries have many methods that are named `kernel` or `__call__`."""
    return str(function.__qualname__.rpartition("<locals>.")[2])


def traced(launcher: Any, config: Any, sites: Sites) -> TracedKernel:
    """`launcher` has just been launched with this `LaunchConfig`, and that line is still on the stack."""
    function, code = launcher.funcBody, launcher.funcBody.__code__
    arguments = inspect.signature(function).bind(*launcher.func_args, **launcher.func_kwargs).arguments
    constants = {name: value for name, value in arguments.items() if type(value) in (int, bool, str)}
    types = (getattr(value, "element_type", None) for value in arguments.values())
    block = _axes(config.block)
    return TracedKernel(
        name=name_of(function),
        symbol=launcher._launch_name,
        site=internals.users_line(sites),
        definition=sites.show(code.co_filename, code.co_firstlineno),
        module=module_of(function),
        setting={**constants, "block": "x".join(str(size or "?") for size in block)},
        dtypes=tuple(dict.fromkeys(kind.__name__ for kind in types if isinstance(kind, type))),
        dispatch=_dispatch(config),
        threads=math.prod(size or 0 for size in block) or None,
        shared_mode="opt_in" if getattr(config, "oversized_smem", "disable") == "disable" else "oversized",
    )


def _dispatch(config: Any) -> Dispatch:
    grid, cluster = _axes(config.grid), _axes(config.cluster if config.has_cluster else (1, 1, 1))
    if getattr(config, "has_fallback_cluster", False):  # the other is only preferred
        cluster = _axes(config.fallback_cluster)
    is_cooperative = _constant(getattr(config, "cooperative", False))
    is_unknown: dict[Resource, bool] = {
        "grid": None in grid,
        "cluster": None in cluster,
        "cooperative_grid": is_cooperative is None or (bool(is_cooperative) and None in grid),
    }
    return Dispatch(
        grid=tuple(size or 1 for size in grid),
        cluster=tuple(size or 1 for size in cluster),
        is_cooperative=bool(is_cooperative),
        block_depth=_axes(config.block)[2] or 1,
        unknown=tuple(resource for resource, unknown in is_unknown.items() if unknown),
    )


def _axes(sizes: Any) -> list[int | None]:
    return [_constant(size) for size in sizes]


def _constant(value: Any) -> int | None:
    """Returns None for a value that the host works out at run time."""
    value = getattr(value, "value", value)  # such as cutlass.Int32(4)
    return int(value) if isinstance(value, int) else None
