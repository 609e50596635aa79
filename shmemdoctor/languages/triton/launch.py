"""Describes a captured Triton launch: its settings, its knobs, and the kernel that any change of them gives."""

import functools
import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar

import triton
from triton.runtime.autotuner import OutOfResources

from shmemdoctor.analysis.search import Safety
from shmemdoctor.analysis.space import Candidate, Kind, Space
from shmemdoctor.languages.interface import CapturedLaunch, CaptureOptions, Effects, TileFacts, Tuning
from shmemdoctor.languages.triton import capture, interpreter
from shmemdoctor.languages.triton.capture import BoundConfig, InterceptedCall
from shmemdoctor.languages.triton.compat.launcher import tuning
from shmemdoctor.languages.triton.compat.launcher.layers import Call, descend, grid_follows
from shmemdoctor.languages.triton.compilation import TritonCompilation
from shmemdoctor.languages.triton.fixes import edits
from shmemdoctor.languages.triton.interpreter.experiment import Experiment
from shmemdoctor.languages.triton.knobs import knobs_for
from shmemdoctor.languages.triton.source.identity import describe_value, plain
from shmemdoctor.languages.triton.source.roles import Roles, roles_of
from shmemdoctor.model import Config, Excess, Fix, Launch, Problem, Setting
from shmemdoctor.projects import project_path
from shmemdoctor.tensors.arguments import tensors_of
from shmemdoctor.tensors.host_copy import host_copier

_REFUSED = Problem("error", "a heuristic or a hook refuses this setting")


class TritonLaunch(CapturedLaunch):
    language, compiler, overflow_name = "triton", f"Triton {triton.__version__}", "OutOfResources"
    schedule: ClassVar[dict[str, Kind]] = {"num_warps": "warps", "num_stages": "stages"}
    configs: list[TritonCompilation]

    def __init__(self, intercepted: InterceptedCall, options: CaptureOptions) -> None:
        self.intercepted, self._options = intercepted, options
        self.configs = [bound.kernel.compilation for bound in intercepted.configs]
        self.name, self.function = self.configs[0].request.name, self.configs[0].request.function
        self.by_handle = intercepted.call is None
        if intercepted.tuning_key:
            self.tuning = Tuning(intercepted.tuning_key, tuple(tuning.key_names(intercepted.tuner)))

    @functools.cached_property
    def roles(self) -> Roles:
        return roles_of(self.function) if self.function else Roles()

    def outline(self) -> Launch:
        code, sites = self.function.fn.__code__ if self.function else None, self._options.sites
        configs, request = self._shown_configs(self.intercepted.configs), self.configs[0].request
        return Launch(
            kernel=self.name,
            site=sites.here(),
            module=_module_of(self.function.fn) if self.function else "",
            caller=sites.caller(),
            dtypes=request.dtypes,
            signature=hashlib.sha256(request.argument_types.encode()).hexdigest()[:8],
            verdict="incomplete",
            available=self._options.device.shared_memory,
            configs=configs,
            definition=code and sites.show(code.co_filename, code.co_firstlineno),
            autotuned=self.intercepted.tuner is not None,
            constants={k: value for k, value in self._shared_constants().items() if k not in configs[0].setting},
        )

    def inherited(self) -> list[tuple[Config, TritonCompilation]]:
        pruned = self.intercepted.inherited
        return [(self._shown_configs([bound])[0], bound.kernel.compilation) for bound in pruned]

    def overflow_error(self, excess: Excess) -> Exception:
        error: Exception = OutOfResources(excess.required, excess.available, excess.resource.replace("_", " "))
        return error

    def space(self, usable: Sequence[int]) -> Space:
        named, roles = set(self._options.tune), self.roles
        names = [*self._autotuned, *self._constexprs(named | roles.depths | roles.shapes)]
        bases = [_setting(bound, names) for bound in self.intercepted.configs]
        if not self.is_replayable:
            schedule = [{name: base[name] for name in self.schedule if name in base} for base in bases]
            return Space(bases, knobs_for(schedule, autotuned=(), named=(), found=(), depths=set()), usable)
        autotuned, found = self._constexprs(set(self._autotuned)), self._constexprs(roles.shapes)
        knobs = knobs_for(bases, autotuned=autotuned, named=self._constexprs(named), found=found, depths=roles.depths)
        return Space(bases, knobs, usable)

    def compilation(self, candidate: Candidate) -> TritonCompilation | Problem:
        try:
            return _REFUSED if self._is_pruned(candidate) else self.kernel(candidate)
        except Exception:  # raised by the user's heuristics or hooks, which never expected this setting
            return _REFUSED

    def unaligned(self, config: int) -> TritonCompilation | None:
        return TritonCompilation.of(self.configs[config].request.unaligned(), self._options) if self.function else None

    def narrowed(self, config: int) -> Iterator[tuple[tuple[str, ...], TritonCompilation]]:
        for names in _fp32_inputs(self.intercepted.configs[0].call, self.roles):
            request = self.configs[config].request.retyped(names, "*fp32", "*fp16")
            yield names, TritonCompilation.of(request, self._options)

    def structure(self, candidate: Candidate) -> TileFacts:
        base, roles, changed = Candidate(candidate.base), self.roles, dict(candidate.changes)
        if not self.is_replayable or self._constants(candidate) == self._constants(base):
            return TileFacts(schedule_only=True)
        original = self.call(base)
        sizes = (name for index, name in enumerate(self.function.arg_names) if index not in self.function.constexprs)
        has_sizes = any(type(original.named.get(name)) is int for name in sizes)
        return TileFacts(
            unfollowed=[name for name in changed if name in roles.gridded and not grid_follows(original, name)],
            uncovered=changed.keys() - roles.gridded - roles.stepped if has_sizes else (),
            is_persistent=roles.is_persistent,
        )

    def compare(self, candidate: Candidate, scratch: str, seconds: float, regrid: tuple[int, str] | None) -> Safety:
        assert self.intercepted.call is not None
        config = self.intercepted.configs[candidate.base].config
        return Experiment(self.intercepted.call, config, dict(candidate.changes), scratch, seconds, regrid).conclude()

    def describe(self, candidate: Candidate, fix: Fix, launch: Launch) -> Fix:
        """The setting gets the names that a config shows, and the values that heuristics derive."""
        call, bound = self.intercepted.call, self.intercepted.configs[candidate.base]
        changes: Setting = dict(candidate.changes)
        changed = self.kernel(candidate).request
        names = [name for name in fix.setting if name in launch.configs[candidate.base].setting or name in changes]
        values = {**fix.setting, **{name: value for name, value in changed.constants.items() if type(value) is int}}
        recipe = None
        if call and self.is_replayable:
            recipe = edits.recipe(call, bound.config, changes, fix.changed_from, self.configs[0].request, changed)
        by_author = tuple(edits.edits(call, bound.config, changes, fix.changed_from, launch))
        return replace(fix, setting={name: values[name] for name in names}, edits=by_author, recipe=recipe)

    def effects(self) -> Effects | None:
        if (call := self.intercepted.configs[0].call) is None:
            return None
        code, roles = call.layer.fn.__code__, roles_of(call.layer)
        place, constants = f"{code.co_filename}:{code.co_firstlineno}", self.configs[0].request.constants
        return Effects(place, call.named, roles.written, constants, roles.follows_addresses)

    def interpret(self, storages: Sequence[Any], seconds: float) -> None:
        call = self.intercepted.configs[0].call
        assert call is not None
        interpreter.interpret(call, storages, seconds)

    def on_host(self) -> "TritonLaunch":
        copy, own = host_copier(), self.intercepted
        configs = [replace(bound, call=bound.call and bound.call.with_tensors(copy)) for bound in own.configs]
        return TritonLaunch(replace(own, call=own.call and own.call.with_tensors(copy), configs=configs), self._options)

    @functools.cached_property
    def is_replayable(self) -> bool:
        """Tells whether walking the layers gives the captured kernels. A wrapper of a library's own may do more."""
        try:
            return all(self._bind(Candidate(base)).key == kernel.key for base, kernel in enumerate(self.configs))
        except Exception:
            return False

    def call(self, candidate: Candidate) -> Call:
        """Returns the call that reaches the JIT function, with the heuristics evaluated anew."""
        call = self.intercepted.call
        assert call is not None
        return descend(call, self.intercepted.configs[candidate.base].config, dict(candidate.changes))

    def kernel(self, candidate: Candidate) -> TritonCompilation:
        if not candidate.changes:
            return self.configs[candidate.base]
        if self.is_replayable:
            return self._bind(candidate)
        return TritonCompilation.of(
            self.configs[candidate.base].request.with_options(dict(candidate.changes)), self._options
        )

    def _is_pruned(self, candidate: Candidate) -> bool:
        """Tells whether the author's own `early_config_prune` rules this tile out."""
        tuner, call = self.intercepted.tuner, self.intercepted.call
        base = self.intercepted.configs[candidate.base].config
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
        with capture.muted():
            call = self.call(candidate)
            kernel = call.layer.run(*call.arguments, **{**call.keywords, "warmup": True})
        compilation: TritonCompilation = kernel.compilation
        return compilation

    @property
    def _autotuned(self) -> list[str]:
        return list(dict.fromkeys(name for one in self.intercepted.configs if one.config for name in one.config.kwargs))

    def _shown_configs(self, configs: Sequence[BoundConfig]) -> tuple[Config, ...]:
        tiles = self._autotuned or self._constexprs(self.roles.shapes)
        names = [*tiles, *self._constexprs({*self._options.tune, *self.roles.depths})]
        return tuple(Config(_setting(bound, names)) for bound in configs)

    def _constants(self, candidate: Candidate) -> str:
        constants = self.kernel(candidate).request.constants
        return describe_value({name: value for name, value in constants.items() if name not in self.roles.depths})

    def _constexprs(self, names: set[str]) -> list[str]:
        """Returns those of `names` that are integer constexprs, in the kernel's order."""
        if self.function is None:
            return []
        constants = self.configs[0].request.constants
        declared = (self.function.arg_names[index] for index in self.function.constexprs)
        return [name for name in declared if name in names and type(constants.get(name)) is int]

    def _shared_constants(self) -> Setting:
        first, *others = (kernel.request.constants for kernel in self.configs)
        declared = [self.function.arg_names[index] for index in self.function.constexprs] if self.function else []
        shown = {name: plain(first[name]) for name in declared if name in first}
        return {name: value for name, value in shown.items() if all(plain(o.get(name)) == value for o in others)}


def _module_of(function: Any) -> str:
    name = str(function.__module__)
    return project_path(Path(function.__code__.co_filename)) if name in ("__main__", "<run_path>") else name


def _setting(bound: BoundConfig, names: Sequence[str]) -> Setting:
    request = bound.kernel.request
    values = {**request.options, **(bound.config.kwargs if bound.config else {}), **request.constants}
    unusual = [name for name, usual in (("num_ctas", 1), ("maxnreg", None)) if values.get(name, usual) != usual]
    return {name: plain(values[name]) for name in (*names, *TritonLaunch.schedule, *unusual) if name in values}


def _fp32_inputs(call: Call | None, roles: Roles) -> list[tuple[str, ...]]:
    """The large ones come first, since small tensors of statistics and scales stay fp32 in 16-bit models."""
    tensors = {name: tensor for name, value in (call.named if call else {}).items() for tensor in tensors_of([value])}
    inputs = {name: tensor for name, tensor in tensors.items() if name not in roles.written} or tensors
    largest = max((tensor.numel() for tensor in inputs.values()), default=0)
    wide = {name: tensor.numel() for name, tensor in tensors.items() if str(tensor.dtype) == "torch.float32"}
    large = tuple(name for name, size in wide.items() if size * 16 >= largest)
    return list(dict.fromkeys([large, tuple(wide)])) if inputs.keys() & large else []
