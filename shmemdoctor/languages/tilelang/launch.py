"""Describes a launch of a TileLang kernel, and the kernel that a change of its factory's arguments gives."""

import ast
import functools
import os
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from shmemdoctor.analysis.space import Candidate, Kind, Knob, Space
from shmemdoctor.healing.room import room_of
from shmemdoctor.languages import common
from shmemdoctor.languages.interface import CapturedLaunch, CaptureOptions, Effects, Launcher
from shmemdoctor.languages.tilelang import internals
from shmemdoctor.languages.tilelang.building import HealCompilation
from shmemdoctor.languages.tilelang.calls import dispatch_of, dtypes_of, kernels_of, written_by
from shmemdoctor.languages.tilelang.compilation import TileLangCompilation, dynamic_part, written_bytes
from shmemdoctor.languages.tilelang.factories import FactoryCall, definition_of
from shmemdoctor.languages.tilelang.internals import kind_of, nodes_of, package
from shmemdoctor.model import (
    Choice,
    Config,
    Dispatch,
    Edit,
    Excess,
    Fix,
    Launch,
    Problem,
    Recipe,
    Setting,
)
from shmemdoctor.store.paths import project_path

_ROLES: dict[tuple[str, str], Kind] = {("Pipelined", "num_stages"): "stages", ("Kernel", "threads"): "warps"}
_COUNTS_THREADS = re.compile(
    r"get_(thread|warp|lane)|thread_binding|\.ws\(|alloc_(local|barrier)|shfl|warp_reduce|Fragment\("
)
_LEAST_THREADS = 128
_REFUSED = Problem("error", "its factory refuses this setting")
_DRIVER_ERRORS: dict[str | None, str] = {
    "cluster": "CUDA_ERROR_INVALID_CLUSTER_SIZE",
    "cooperative_grid": "CUDA_ERROR_COOPERATIVE_LAUNCH_TOO_LARGE",
}


def schedule_of(definition: ast.FunctionDef | None) -> dict[str, Kind]:
    """Returns the arguments that only give a pipeline its stages, or a kernel its threads."""
    if definition is None:
        return {}
    nodes = list(ast.walk(definition))
    given: dict[ast.AST, Kind] = {}
    for call in (node for node in nodes if isinstance(node, ast.Call)):
        name = ast.unparse(call.func).rpartition(".")[2]
        given |= {one.value: _ROLES[name, one.arg] for one in call.keywords if one.arg and (name, one.arg) in _ROLES}
    # An assertion, or a comparison that chooses a layout, makes no number from it.
    harmless = {part for node in nodes if isinstance(node, ast.Assert) for part in ast.walk(node)}
    harmless |= {node.left for node in nodes if isinstance(node, ast.Compare) and _is_constant(node.comparators)}
    otherwise = {node.id for node in nodes if isinstance(node, ast.Name) and node not in given and node not in harmless}
    parameters = {node.arg for node in (*definition.args.args, *definition.args.kwonlyargs)} - otherwise
    found = {node.id: kind for node, kind in given.items() if isinstance(node, ast.Name) and node.id in parameters}
    is_by_thread = _COUNTS_THREADS.search(ast.unparse(definition))
    return {name: kind for name, kind in found.items() if not (kind == "warps" and is_by_thread)}


def _knobs_for(bases: Sequence[Setting], schedule: dict[str, Kind], named: Collection[str]) -> list[Knob]:
    """A tile takes the values that the author's configs list, and halvings if the user has `named` it."""
    knobs, values = [], common.listed_values(bases)
    for name in bases[0]:
        listed = values.get(name)
        if not listed:
            continue
        if schedule.get(name) == "stages":
            knobs.append(common.stages_knob(name, listed))
        elif name in schedule:
            knobs.append(Knob(name, "warps", common.halvings(listed, _LEAST_THREADS)))
        elif name in named:
            knobs.append(common.named_tile_knob(name, listed))
        else:
            knobs.append(Knob(name, "tile", tuple(sorted(listed))))
    return [knob for knob in knobs if len(knob.values) > 1]


def _is_constant(nodes: Sequence[ast.expr]) -> bool:
    return all(isinstance(node, ast.Constant) for node in nodes)


@dataclass(frozen=True)
class TileLangVariant:
    """Describes the kernel of one config. One whose factory is not known has no call."""

    compilation: TileLangCompilation
    call: FactoryCall | None
    written_config: dict[str, Any]
    build: Callable[[tuple[tuple[str, int], ...]], Any]
    """Compiles it to the end with these changes, and returns what launches that on a real GPU."""
    build_healed: Callable[[], Any]

    @property
    def config(self) -> Setting:
        return {name: value for name, value in self.written_config.items() if type(value) in (int, float, bool, str)}


@dataclass
class Invocation:
    """Describes one call of a kernel."""

    given: tuple[Any, ...]
    keywords: dict[str, Any]
    named: dict[str, Any]
    """These are all arguments, the outputs included."""
    result: Any
    """These are blank outputs, until a real GPU has given others."""

    def through(self, function: Callable[..., Any]) -> Launcher:
        def launch() -> None:
            self.result = function(*self.given, **self.keywords)

        return launch


class TileLangLaunch(CapturedLaunch):
    language, overflow_name = "tilelang", "InternalError"

    def __init__(
        self, variants: Sequence[TileLangVariant], options: CaptureOptions, invocation: Invocation | None
    ) -> None:
        self._variants, self._options, self._invocation = variants, options, invocation
        self.configs: list[TileLangCompilation] = [variant.compilation for variant in variants]
        self._call, self._function = variants[0].call, variants[0].compilation.function
        self.name = internals.name_of(self._function, self._call.code.co_name if self._call else None)
        self._is_tuned = self.configs[0].is_tuned
        self.source = self._call.source if self._call else ""

    @property
    def compiler(self) -> str:  # type: ignore[override]
        return f"TileLang {internals.version()}"

    @functools.cached_property
    def schedule(self) -> dict[str, Any]:  # type: ignore[override]
        return schedule_of(definition_of(self._call.code)) if self._call else {}

    def outline(self) -> Launch:
        sites, settings = self._options.sites, self._settings
        code = self._call.code if self._call else internals.written_code(self._function)
        given = self._call.values if self._call else {}
        return replace(
            common.outline_of(self, sites.here(), map(Config, settings), self._options.device),
            caller=sites.caller(),
            definition=code and sites.show(code.co_filename, code.co_firstlineno),
            module=_module_of(code.co_filename) if code else "",
            autotuned=self._is_tuned,
            constants={name: value for name, value in given.items() if name not in settings[0]},
            dtypes=dtypes_of(self._function),
            signature=common.signature_of(_shapes(self._function)),
            version=internals.version(),
        )

    def space(self, usable: Sequence[int], *, below_listed: bool = False) -> Space:
        knobs = _knobs_for(self._settings, self.schedule, self._options.tune) if self._call else []
        return Space(self._settings, knobs, usable)

    def compilation(self, candidate: Candidate) -> TileLangCompilation | Problem:
        variant = self._variants[candidate.base]
        if not (candidate.changes and variant.call):
            return variant.compilation
        try:
            return replace(variant.compilation, function=variant.call.changed(dict(candidate.changes)).function())
        except Exception:  # raised by the user's own code, which never expected this setting
            return _REFUSED

    def dispatch(self, candidate: Candidate) -> Dispatch:
        changed = self.compilation(candidate)
        compilation = self.configs[candidate.base] if isinstance(changed, Problem) else changed
        return dispatch_of(compilation, self._invocation.named if self._invocation else None, self._options.device)

    def healing(self, config: int, prefer: Choice | None, *, is_broken: bool = False) -> HealCompilation | None:
        return None if is_broken else HealCompilation(self.configs[config], room_of(self._options.device), prefer)

    def untried_tiles(self, config: int) -> list[str]:
        """Returns the arguments that give smaller buffers for the same tensors when they are halved."""
        call, written = self._variants[config].call, self.configs[config].function
        knobs, found = {*self.space([config]).knobs, *self.schedule, *self._options.tune}, []
        for name, value in call.values.items() if call else ():
            if name not in knobs and type(value) is int and value % (2 * common.MIN_TILE) == 0 and value > 0:
                halved = self.compilation(Candidate(config, ((name, value // 2),)))
                if not isinstance(halved, Problem) and _is_retiled(halved.function, written):
                    found.append(name)
        return found

    def why_unsearched(self, config: int) -> str:
        call = self._variants[config].call
        if not (call and call.identity):
            return "no setting was searched, since its factory cannot be called again. Put it under tilelang.jit"
        if "stages" in self.schedule.values() or not _is_pipelined(self.configs[config].function):
            return ""
        return (
            "its stages were not searched, since they are no plain argument of its factory. Lower them in T.Pipelined"
        )

    def describe(self, candidate: Candidate, fix: Fix, launch: Launch) -> Fix:
        variant, changes = self._variants[candidate.base], dict(candidate.changes)
        if variant.call is None:
            return fix
        if tiles := [name for name in changes if name not in self.schedule]:
            who = "--tune names" if set(tiles) & set(self._options.tune) else "the author's configs list"
            fix = replace(fix, reason=f"the result with another {' and '.join(tiles)} is untested: {who} it")
        if self._is_tuned:
            edit = Edit(launch.definition or launch.site, _config_to_add(variant, changes))
        else:
            text = f"pass {_keywords(changes)} to {variant.call.code.co_name}"
            edit = Edit(self._options.sites.shorten(variant.call.site), text)
        return replace(fix, edits=(edit,), recipe=_recipe_for(variant.call, fix, variant.config))

    def overflow_error(self, excess: Excess) -> Exception:
        if self._is_tuned:
            return RuntimeError(internals.NO_CONFIG)
        if excess.resource == "shared_memory" and excess.available == self._options.device.static_shared:
            return RuntimeError(self._static_overflow)
        error: Exception = package().tvm.error.InternalError(f"{internals.OVERFLOW} {excess.required}")
        return error

    def is_refusal(self, error: Exception) -> bool:
        return internals.OVERFLOW in str(error) or "CUDALaunch Error" in str(error)

    def error_line(self, launch: Launch) -> str | None:
        if self._is_tuned:
            return f"RuntimeError: {internals.NO_CONFIG}"
        if launch.resource != "shared_memory":
            return f"InternalError: CUDALaunch Error: {_DRIVER_ERRORS.get(launch.resource, 'CUDA_ERROR_INVALID_VALUE')}"
        size = dynamic_part(launch.buffers, launch.required or 0) if launch.buffers else launch.required
        if not size or any(cause.code == "static-limit" for cause in launch.causes):
            return f"RuntimeError: {self._static_overflow}"
        return f"InternalError: {internals.OVERFLOW} {size}"

    @property
    def _static_overflow(self) -> str:
        return f"Entry function '{self._function.attrs['global_symbol']}_kernel' uses too much shared data"

    def effects(self) -> Effects | None:
        if self._invocation is None:
            return None
        return Effects(f"{self.name} {self.source}", self._invocation.named, written_by(self.configs[0]), (), False)

    def launcher(self, candidate: Candidate, fix: Fix | None, loader: None) -> Launcher | None:
        variant = self._variants[candidate.base]
        return self._invocation.through(variant.build(candidate.changes)) if self._invocation else None

    def healed_launcher(self, config: int, loader: None) -> Launcher | None:
        return self._invocation.through(self._variants[config].build_healed()) if self._invocation else None

    @property
    def has_several_kernels(self) -> bool:
        return len(kernels_of(self.configs[0])) > 1

    @functools.cached_property
    def _settings(self) -> list[Setting]:
        names = [*(name for one in self._variants for name in one.config), *self._options.tune, *self.schedule]
        values = [one.call.values if one.call else one.config for one in self._variants]
        return [{name: own[name] for name in dict.fromkeys(names) if name in own} for own in values]


def _recipe_for(call: FactoryCall, fix: Fix, config: Setting) -> Recipe:
    change = {name: fix.setting[name] for name in fix.changed_from}
    return Recipe(
        kernel=call.code.co_name,
        file=call.file,
        source=call.source,
        specialization=call.changed(change).identity,
        original=call.identity,
        layers=int(bool(config)),
        change=change,
        was=fix.changed_from,
        config={name: value for name, value in config.items() if value is not None},
        reach="kernel" if fix.holds_at_any_size else "launch",
        language="tilelang",
    )


def _config_to_add(variant: TileLangVariant, changes: Mapping[str, int]) -> str:
    """An object among a config's values cannot be printed as source, and the fix was measured with it."""
    if len(variant.config) < len(variant.written_config):
        return f"add a copy of the config dict({_keywords(variant.config)}, ...) with {_keywords(changes)}"
    return f"add the config dict({_keywords({**variant.config, **changes})})"


def _keywords(values: Mapping[str, object]) -> str:
    return ", ".join(f"{name}={value!r}" for name, value in values.items())


def _shapes(function: Any) -> list[str]:
    return [str(one.shape) for one in function.buffer_map.values()]


def _is_pipelined(function: Any) -> bool:
    loops = (node for node in nodes_of(function.body) if kind_of(node) == "For")
    return any(int(loop.annotations.get("num_stages", 0)) > 1 for loop in loops)


def _is_retiled(function: Any, written: Any) -> bool:
    return _shapes(function) == _shapes(written) and written_bytes(function) < written_bytes(written)


def _module_of(path: str) -> str:
    _, found, inside = path.rpartition("-packages" + os.sep)
    return inside.removesuffix(".py").replace(os.sep, ".") if found else project_path(Path(path))
