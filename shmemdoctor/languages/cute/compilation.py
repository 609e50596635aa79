"""Reads each kernel's footprint from what the DSL has traced and compiled in the script's own process.

The DSL's pipeline of passes is the slow part, so what that makes of a module is kept in the footprint cache.
"""

import base64
import functools
import inspect
import math
import re
import zlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, ClassVar

from shmemdoctor.healing.remembered import key_of
from shmemdoctor.healing.room import UnhealableError, room_of
from shmemdoctor.languages.common import cache_key
from shmemdoctor.languages.cute import internals, modules, swapping
from shmemdoctor.languages.interface import Compilation, Goal, LaunchSink
from shmemdoctor.model import Device, Dispatch, Footprint, Problem, Resource, Setting
from shmemdoctor.model.footprint import SharedMode
from shmemdoctor.source.sites import Sites
from shmemdoctor.store.paths import module_of
from shmemdoctor.system import cuobjdump
from shmemdoctor.system.digests import digest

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


@dataclass
class HealCompilation(Compilation):
    """Builds the module that `run` would, and gives one kernel's part in that."""

    symbol: str
    traced: swapping.Traced
    threads: int | None
    device: Device
    only_goal: ClassVar[Goal] = "binary"
    slowness: ClassVar[int] = 10

    @functools.cached_property
    def key(self) -> str:  # type: ignore[override]
        return key_of(
            self.symbol, digest(self.traced.bytecode), self.traced.pipeline, internals.version(), room_of(self.device)
        )

    def measure(self, goal: Goal, scratch: str) -> Footprint:
        try:
            text, heals = swapping.build(self.traced, room_of(self.device))
        except UnhealableError as error:
            return Footprint(unhealed=str(error))
        if self.symbol not in heals:
            return Footprint(unhealed=swapping.ONLY_STATIC)
        heal, binary = heals[self.symbol], modules.read_module(text).binary
        built = BuiltKernel(self.symbol, binary, heal.shared, self.threads, "opt_in", self.device)
        return replace(built.measure(goal, scratch), heal=heal)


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
        return Footprint(code=base64.b64encode(zlib.compress(modules.bytecode_of(self.module), 1)).decode())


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
            modules.replace_contents(module, zlib.decompress(base64.b64decode(code)))
    return run(modules.NO_PASSES) if code else run()  # the script needs the error itself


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


def traced(launcher: Any, config: Any, sites: Sites) -> TracedKernel:
    """`launcher` has just been launched with this `LaunchConfig`, and that line is still on the stack."""
    function, code = launcher.funcBody, launcher.funcBody.__code__
    arguments = inspect.signature(function).bind(*launcher.func_args, **launcher.func_kwargs).arguments
    constants = {name: value for name, value in arguments.items() if type(value) in (int, bool, str)}
    types = (getattr(value, "element_type", None) for value in arguments.values())
    block = _axes(config.block)
    return TracedKernel(
        name=internals.name_of(function),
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
