"""A captured launch as something to measure: its settings, its knobs, and the kernel that any change would give."""

import functools
import hashlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from shmemdoctor.analysis.space import Candidate, Space, knobs_for
from shmemdoctor.examination.context import Context
from shmemdoctor.examination.measuring import TritonCompilation
from shmemdoctor.languages.triton.capture import BoundConfig, Capture, InterceptedCall
from shmemdoctor.languages.triton.compat.launcher import tuning
from shmemdoctor.languages.triton.compat.launcher.layers import Call, descend
from shmemdoctor.languages.triton.source.roles import Roles, roles_of
from shmemdoctor.model import Config, Launch, Scalar, Setting
from shmemdoctor.projects import project_path

_SCHEDULE = ("num_warps", "num_stages")


class TritonLaunch:
    def __init__(self, captured: InterceptedCall, capture: Capture, context: Context) -> None:
        self.captured, self._capture, self._context = captured, capture, context
        self.function = captured.variants[0].kernel.request.function
        self.roles = roles_of(self.function) if self.function else Roles()
        self.kernels = [keyed(variant) for variant in captured.variants]
        self._autotuned = list(dict.fromkeys(name for v in captured.variants if v.config for name in v.config.kwargs))

    def outline(self) -> Launch:
        """The launch that is being made, before anything is measured."""
        code = self.function.fn.__code__ if self.function else None
        configs = self.configs(self.captured.variants)
        shared = self._shared_constants()
        return Launch(
            kernel=self.kernels[0].request.name,
            site=self._context.sites.here(),
            module=_module_of(self.function.fn) if self.function else "",
            caller=self._context.sites.caller(),
            dtypes=self.kernels[0].request.dtypes,
            signature=hashlib.sha256(self.kernels[0].request.argument_types.encode()).hexdigest()[:8],
            verdict="incomplete",
            available=self._context.device.shared_memory,
            configs=configs,
            definition=code and self._context.sites.show(code.co_filename, code.co_firstlineno),
            autotuned=self.captured.tuner is not None,
            constants={name: value for name, value in shared.items() if name not in configs[0].setting},
        )

    def configs(self, variants: Sequence[BoundConfig]) -> tuple[Config, ...]:
        tiles = [] if self._autotuned else self._constexprs(self.roles.shapes)
        names = [*self._autotuned, *tiles, *self._constexprs({*self._context.task.tune, *self.roles.depths})]
        return tuple(Config(_setting(variant, names)) for variant in variants)

    def space(self, usable: Sequence[int]) -> Space:
        names = [
            *self._autotuned,
            *self._constexprs({*self._context.task.tune, *self.roles.depths, *self.roles.shapes}),
        ]
        bases = [_setting(variant, names) for variant in self.captured.variants]
        if not self.is_replayable:
            schedule = [{name: base[name] for name in _SCHEDULE if name in base} for base in bases]
            return Space(bases, knobs_for(schedule, autotuned=(), named=(), found=(), depths=set()), usable)
        knobs = knobs_for(
            bases,
            autotuned=self._constexprs(set(self._autotuned)),
            named=self._constexprs(set(self._context.task.tune)),
            found=self._constexprs(self.roles.shapes),
            depths=self.roles.depths,
        )
        return Space(bases, knobs, usable)

    @functools.cached_property
    def is_replayable(self) -> bool:
        """Whether walking the layers gives the captured kernels. A wrapper of a library's own may do more."""
        try:
            return all(self._bind(Candidate(base)).key == kernel.key for base, kernel in enumerate(self.kernels))
        except Exception:
            return False

    def call(self, candidate: Candidate, outermost: Call | None = None) -> Call:
        """The call that reaches the JIT function, with the heuristics evaluated anew."""
        call = outermost or self.captured.call
        assert call is not None
        return descend(call, self.captured.variants[candidate.base].config, dict(candidate.changes))

    def shown(self, candidate: Candidate, nominal: Setting) -> Setting:
        """A candidate's setting with the names that a config shows, and the values that heuristics derive."""
        base = self.configs(self.captured.variants)[candidate.base].setting
        constants = self.kernel(candidate).request.constants
        names = [name for name in nominal if name in base or name in dict(candidate.changes)]
        return {name: constants[name] if type(constants.get(name)) is int else nominal[name] for name in names}

    def kernel(self, candidate: Candidate) -> TritonCompilation:
        if not candidate.changes:
            return self.kernels[candidate.base]
        if self.is_replayable:
            return self._bind(candidate)
        return TritonCompilation.of(
            self.kernels[candidate.base].request.with_options(dict(candidate.changes)), self._context
        )

    def is_pruned(self, candidate: Candidate) -> bool:
        """Whether the author's own `early_config_prune` rules this tile out."""
        tuner, call = self.captured.tuner, self.captured.call
        base = self.captured.variants[candidate.base].config
        if not (call and base and getattr(tuner, "early_config_prune", None)):
            return False
        config = tuning.changed_config(base, dict(candidate.changes))
        if config.kwargs == base.kwargs:
            return False
        reached = self.call(Candidate(candidate.base))
        positional = dict(zip(tuner.arg_names, call.arguments, strict=False))
        keywords = {name: value for name, value in reached.keywords.items() if name not in base.kwargs}
        try:
            kept = tuning.early_prune(tuner, [base, config], positional, keywords)
        except Exception:
            return False
        return not any(other.kwargs == config.kwargs for other in kept)

    def _bind(self, candidate: Candidate) -> TritonCompilation:
        with self._capture.muted():
            call = self.call(candidate)
            kernel = call.layer.run(*call.arguments, **{**call.keywords, "warmup": True})
        return TritonCompilation(kernel.request, kernel.hash)

    def _constexprs(self, names: set[str]) -> list[str]:
        """Those of `names` that are integer constexprs, in the kernel's order."""
        if self.function is None:
            return []
        constants = self.kernels[0].request.constants
        declared = (self.function.arg_names[index] for index in self.function.constexprs)
        return [name for name in declared if name in names and type(constants.get(name)) is int]

    def _shared_constants(self) -> Setting:
        first, *others = (kernel.request.constants for kernel in self.kernels)
        declared = [self.function.arg_names[index] for index in self.function.constexprs] if self.function else []
        shown = {name: plain(first[name]) for name in declared if name in first}
        return {name: value for name, value in shown.items() if all(plain(o.get(name)) == value for o in others)}


def _module_of(function: Any) -> str:
    name = str(function.__module__)
    return project_path(Path(function.__code__.co_filename)) if name in ("__main__", "<run_path>") else name


def keyed(variant: BoundConfig) -> TritonCompilation:
    return TritonCompilation(variant.kernel.request, variant.kernel.hash)


def _setting(variant: BoundConfig, names: Sequence[str]) -> Setting:
    request = variant.kernel.request
    values = {**request.options, **(variant.config.kwargs if variant.config else {}), **request.constants}
    unusual = [name for name, usual in (("num_ctas", 1), ("maxnreg", None)) if values.get(name, usual) != usual]
    return {name: plain(values[name]) for name in (*names, *_SCHEDULE, *unusual) if name in values}


def plain(value: Any) -> Scalar:
    if value is None or type(value) in (bool, int, str) or (type(value) is float and abs(value) < float("inf")):
        return value  # type: ignore[no-any-return]
    return str(getattr(value, "__name__", value))[:80]
