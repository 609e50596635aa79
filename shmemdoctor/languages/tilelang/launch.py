"""Describes a launch of a TileLang kernel, and the kernel that a change of its factory's arguments gives."""

import functools
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from shmemdoctor.analysis.space import Candidate, Space
from shmemdoctor.files.fixes import digest_of
from shmemdoctor.languages.interface import CapturedLaunch, CaptureOptions, Effects, TileFacts
from shmemdoctor.languages.tilelang import internals, parameters
from shmemdoctor.languages.tilelang.allocations import dynamic_part
from shmemdoctor.languages.tilelang.compilation import TileLangCompilation
from shmemdoctor.languages.tilelang.factories import FactoryCall
from shmemdoctor.languages.tilelang.knobs import knobs_for, schedule_of
from shmemdoctor.model import Config, Edit, Excess, Fix, Launch, Problem, Recipe, Setting
from shmemdoctor.projects import project_path

NO_CONFIG = "Auto-tuning failed: No configuration successfully compiled and passed benchmarking/validation."
_REFUSED = Problem("error", "its factory refuses this setting")


@dataclass(frozen=True)
class Variant:
    """Describes the kernel of one config. One that is given to `tilelang.compile` has no call."""

    compilation: TileLangCompilation
    call: FactoryCall | None
    config: Setting


class TileLangLaunch(CapturedLaunch):
    language, overflow_name = "tilelang", "InternalError"

    def __init__(self, variants: Sequence[Variant], options: CaptureOptions, arguments: dict[str, Any] | None) -> None:
        self._variants, self._options, self._arguments = variants, options, arguments
        self.configs: list[TileLangCompilation] = [variant.compilation for variant in variants]
        self._call, self._function = variants[0].call, variants[0].compilation.function
        self.name, self._is_tuned = str(self._function.attrs["global_symbol"]), self.configs[0].is_tuned
        self.source = self._call.source if self._call else ""

    @property
    def compiler(self) -> str:  # type: ignore[override]
        return f"TileLang {internals.version()}"

    @functools.cached_property
    def schedule(self) -> dict[str, Any]:  # type: ignore[override]
        return schedule_of(self._call.definition) if self._call else {}

    def outline(self) -> Launch:
        sites, settings = self._options.sites, self._settings
        code = self._call.code if self._call else getattr(getattr(self._function, "orig_func", None), "__code__", None)
        given = self._call.values if self._call else {}
        return Launch(
            kernel=self.name,
            site=sites.here(),
            caller=sites.caller(),
            verdict="incomplete",
            available=self._options.device.shared_memory,
            configs=tuple(map(Config, settings)),
            definition=code and sites.show(code.co_filename, code.co_firstlineno),
            module=_module_of(code.co_filename) if code else "",
            autotuned=self._is_tuned,
            constants={name: value for name, value in given.items() if name not in settings[0]},
            dtypes=parameters.dtypes_of(self._function),
            signature=digest_of([str(one.shape) for one in self._function.buffer_map.values()])[:8],
            language=self.language,
            version=internals.version(),
        )

    def space(self, usable: Sequence[int], *, below_listed: bool = False) -> Space:
        knobs = knobs_for(self._settings, self.schedule, self._options.tune) if self._call else []
        return Space(self._settings, knobs, usable)

    def compilation(self, candidate: Candidate) -> TileLangCompilation | Problem:
        variant = self._variants[candidate.base]
        if not (candidate.changes and variant.call):
            return variant.compilation
        try:
            return replace(variant.compilation, function=variant.call.changed(dict(candidate.changes)).function())
        except Exception:  # raised by the user's own code, which never expected this setting
            return _REFUSED

    def structure(self, candidate: Candidate) -> TileFacts:
        tiles = tuple(name for name, _ in candidate.changes if name not in self.schedule)
        return TileFacts("unknown", "TileLang's code is not read", tiles) if tiles else TileFacts("schedule_only")

    def describe(self, candidate: Candidate, fix: Fix, launch: Launch) -> Fix:
        variant, changes = self._variants[candidate.base], dict(candidate.changes)
        if variant.call is None:
            return fix
        if tiles := [name for name in changes if name not in self.schedule]:
            who = "--tune names" if set(tiles) & set(self._options.tune) else "the author's configs list"
            fix = replace(fix, reason=f"the result with another {' and '.join(tiles)} is untested: {who} it")
        if self._is_tuned:
            words = ", ".join(f"{name}={value!r}" for name, value in {**variant.config, **changes}.items())
            edit = Edit(launch.definition or launch.site, f"add the config dict({words})")
        else:
            words = ", ".join(f"{name}={value}" for name, value in changes.items())
            edit = Edit(self._options.sites.shorten(variant.call.site), f"pass {words} to {variant.call.code.co_name}")
        return replace(fix, edits=(edit,), recipe=recipe_for(variant.call, fix, variant.config))

    def overflow_error(self, excess: Excess) -> Exception:
        kind: type[Exception] = RuntimeError if self._is_tuned else internals.package().tvm.error.InternalError
        return kind(NO_CONFIG if self._is_tuned else f"{internals.OVERFLOW} {excess.required}")

    def error_line(self, launch: Launch) -> str | None:
        if self._is_tuned:
            return f"RuntimeError: {NO_CONFIG}"
        if launch.resource != "shared_memory":
            return "InternalError: CUDALaunch Error: CUDA_ERROR_INVALID_VALUE"
        size = dynamic_part(launch.buffers, launch.required or 0) if launch.buffers else launch.required
        return f"InternalError: {internals.OVERFLOW} {size}"

    def effects(self) -> Effects | None:
        if self._arguments is None:
            return None
        return Effects(f"{self.name} {self.source}", self._arguments, _written_by(self.configs[0]), (), False)

    @functools.cached_property
    def _settings(self) -> list[Setting]:
        names = [*(name for one in self._variants for name in one.config), *self._options.tune, *self.schedule]
        values = [one.call.values if one.call else one.config for one in self._variants]
        return [{name: own[name] for name in dict.fromkeys(names) if name in own} for own in values]


def recipe_for(call: FactoryCall, fix: Fix, config: Setting) -> Recipe:
    change = {name: fix.setting[name] for name in fix.changed_from}
    return Recipe(
        kernel=call.code.co_name,
        file=call.file,
        source=call.source,
        specialization=digest_of(call.changed(change).values),
        original=digest_of(call.values),
        layers=int(bool(config)),
        change=change,
        was=fix.changed_from,
        config={name: value for name, value in config.items() if value is not None},
        reach="kernel" if fix.basis == "schedule" else "launch",
        language="tilelang",
    )


@functools.cache
def _written_by(compilation: TileLangCompilation) -> set[str]:
    return parameters.written_by(compilation.function)


def _module_of(path: str) -> str:
    _, found, inside = path.rpartition("-packages" + os.sep)
    return inside.removesuffix(".py").replace(os.sep, ".") if found else project_path(Path(path))
