"""Describes a captured Triton launch: its settings, its knobs, and the kernel that any change of them gives."""

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar

import triton
from triton.runtime.autotuner import OutOfResources

from shmemdoctor.analysis.estimate import UnmodelledError, Work
from shmemdoctor.analysis.space import Candidate, Kind, Knob, Space
from shmemdoctor.analysis.verdicts import shape_refusal
from shmemdoctor.languages import common
from shmemdoctor.languages.interface import (
    CapturedLaunch,
    CaptureOptions,
    Effects,
    Inheritance,
    Launcher,
    Rival,
)
from shmemdoctor.languages.triton import capture, edits, interpreter, launcher_shims
from shmemdoctor.languages.triton.capture import BoundConfig, InterceptedCall
from shmemdoctor.languages.triton.compilation import HealCompilation, TritonCompilation, healing_of
from shmemdoctor.languages.triton.compiler_shims import target_of
from shmemdoctor.languages.triton.experiment import Experiment
from shmemdoctor.languages.triton.kernel_source import Roles, identity_of, plain, roles_of
from shmemdoctor.languages.triton.launcher_shims import (
    Call,
    bound_arguments,
    constexpr_names,
    descend,
    dispatch_of,
    grid_of,
)
from shmemdoctor.languages.triton.loader import TritonLoader
from shmemdoctor.languages.triton.tiles.grids import GridError
from shmemdoctor.languages.triton.tiles.memory import overlaps_of
from shmemdoctor.languages.triton.tiles.retiling import Retiling, facts_of
from shmemdoctor.languages.triton.variants import TritonVariants
from shmemdoctor.languages.triton.workload import work_of
from shmemdoctor.model import Cause, Choice, Config, Device, Dispatch, Excess, Fix, Launch, Problem, Safety, Setting
from shmemdoctor.store.cache import FootprintCache
from shmemdoctor.store.fixes import DIGEST_LENGTH
from shmemdoctor.store.paths import module_of
from shmemdoctor.tensors.arguments import tensors_of

_WARPS = (1, 2, 4, 8)
_REFUSED = Problem("error", "a heuristic or a hook refuses this setting")
_OTHER_WINNER = Cause(
    "other-winner", "its setting is taken from a best_config, and is launched if that config is the fastest"
)


def knobs_for(
    bases: Sequence[Setting], *, autotuned: Iterable[str], named: Iterable[str], found: Iterable[str], depths: set[str]
) -> list[Knob]:
    """Returns the knobs of a launch.

    Tiles only shrink: those `named` by the user, those `found` in the kernel, and the `autotuned` ones, which stay
    within the range that the author listed. `depths` are the constexprs that give a loop's number of stages.
    """
    listed = common.listed_values(bases)
    knobs: dict[str, Knob] = {}
    for name in found:
        if name in listed:
            usual = common.halvings(listed[name], common.MIN_TILE)
            finer = tuple(value for value in common.halvings(listed[name], 1) if value < usual[0])
            knobs[name] = Knob(name, "tile", usual, declared=False, finer=finer)
    for name in autotuned:
        if len(listed.get(name, ())) > 1:
            knobs[name] = Knob(name, "tile", _within(listed[name]), declared=False)
    for name in named:
        if name in listed:
            knobs[name] = common.named_tile_knob(name, listed[name])
    for name in ("num_stages", *sorted(depths)):
        if name in listed:
            knobs[name] = common.stages_knob(name, listed[name])
    if "num_warps" in listed:
        warps = {*_WARPS, *listed["num_warps"]}
        if max(listed["num_warps"]) >= 8:
            warps.add(16)
        knobs["num_warps"] = Knob("num_warps", "warps", tuple(sorted(warps)), may_grow=True)
    return [knob for knob in knobs.values() if knob.values[1:] or knob.finer]


def _within(listed: set[int]) -> tuple[int, ...]:
    """Returns the listed values, with the powers of two between them if they are all powers of two."""
    if any(value & (value - 1) for value in listed):
        return tuple(sorted(listed))
    return common.halvings(listed, floor=min(listed))


def is_size_of_data(name: str, arguments: Mapping[str, Any]) -> bool:
    return any(arguments.get(name) in tensor.shape for tensor in tensors_of(arguments.values()))


class TritonLaunch(CapturedLaunch):
    language, compiler, overflow_name = "triton", f"Triton {triton.__version__}", "OutOfResources"
    schedule: ClassVar[dict[str, Kind]] = {"num_warps": "warps", "num_stages": "stages"}
    configs: list[TritonCompilation]

    def __init__(self, intercepted: InterceptedCall, options: CaptureOptions, *, is_copy: bool = False) -> None:
        self.intercepted, self._options, self._is_copy = intercepted, options, is_copy
        self.configs = [bound.kernel.compilation for bound in intercepted.configs]
        self.name, self.function = self.configs[0].request.name, self.configs[0].request.function

    @functools.cached_property
    def roles(self) -> Roles:
        return roles_of(self.function) if self.function else Roles()

    @functools.cached_property
    def source(self) -> str:  # type: ignore[override]
        return identity_of(self.function).digest[:DIGEST_LENGTH]

    def outline(self) -> Launch:
        code, sites = self.function.fn.__code__ if self.function else None, self._options.sites
        configs, request = self._shown_configs(self.intercepted.configs), self.configs[0].request
        return replace(
            common.outline_of(self, sites.here(), configs, self._options.device),
            module=module_of(self.function.fn) if self.function else "",
            caller=sites.caller(),
            dtypes=request.dtypes,
            signature=common.signature_of(request.argument_types),
            causes=(_OTHER_WINNER,) if self.intercepted.is_alternative else (),
            definition=code and sites.show(code.co_filename, code.co_firstlineno),
            grid=self.intercepted.configs[0].grid,
            autotuned=self.intercepted.tuner is not None,
            constants={k: value for k, value in self._shared_constants().items() if k not in configs[0].setting},
        )

    def dispatch(self, candidate: Candidate) -> Dispatch:
        return dispatch_of(self.configs[candidate.base].request.options, self._grid(candidate))

    def _grid(self, candidate: Candidate) -> tuple[int, ...]:
        is_regridded = candidate.changes and self.is_replayable and not self.intercepted.warmup
        return grid_of(self.changed_call(candidate)) if is_regridded else self.intercepted.configs[candidate.base].grid

    def overlaps(self) -> tuple[str, ...]:
        call = self.intercepted.configs[0].call
        return tuple(map(str, overlaps_of(self.roles, call.named))) if call else ()

    def inheritance(self) -> Inheritance | None:
        earlier = self.intercepted.earlier
        if earlier is None:
            return None
        rivals: list[Rival] = []
        differing: dict[str, None] = {}
        for tried, reused in zip(earlier.configs, self.intercepted.reused, strict=True):
            if reused is None:
                rivals.append(Rival(tried.kernel.compilation, None, Dispatch()))
                continue
            dispatch = dispatch_of(reused.kernel.request.options, reused.grid)
            rivals.append(Rival(tried.kernel.compilation, reused.kernel.compilation, dispatch))
            before, now = tried.kernel.request.constants, reused.kernel.request.constants
            differing |= {name: None for name in before | now if plain(before.get(name)) != plain(now.get(name))}
        is_unchanged = all(one.reused and one.reused.key == one.tried.key for one in rivals)
        if is_unchanged and not any(shape_refusal(one.dispatch, self._options.device) for one in rivals):
            return None
        key = tuple(launcher_shims.key_names(self.intercepted.tuner))
        return Inheritance(earlier.site, key, tuple(differing), rivals)

    def overflow_error(self, excess: Excess) -> Exception:
        return overflow_error(excess)

    def space(self, usable: Sequence[int], *, below_listed: bool = False) -> Space:
        named, roles = set(self._options.tune), self.roles
        names = [*self._autotuned, *self.integer_constexprs(named | roles.depths | roles.shapes)]
        bases = [_setting(bound, names) for bound in self.intercepted.configs]
        if not self.is_replayable:
            schedule = [{name: base[name] for name in self.schedule if name in base} for base in bases]
            return Space(bases, knobs_for(schedule, autotuned=(), named=(), found=(), depths=set()), usable)
        autotuned, found = self.integer_constexprs(set(self._autotuned)), self.integer_constexprs(roles.shapes)
        autotuned = [name for name in autotuned if not (below_listed and name in found)]
        knobs = knobs_for(
            bases, autotuned=autotuned, named=self.integer_constexprs(named), found=found, depths=roles.depths
        )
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

    def for_device(self, config: int, device: Device) -> TritonCompilation | None:
        request = self.configs[config].request.retargeted(target_of(device))
        return TritonCompilation.of(request, self._options) if self.function else None

    def healing(self, config: int, prefer: Choice | None, *, is_broken: bool = False) -> HealCompilation | None:
        grid = self.dispatch(Candidate(config)).grid
        return healing_of(self.configs[config], self._options.device, prefer, grid, is_broken=is_broken)

    def variants(self, config: int) -> TritonVariants | None:
        call, own = self.intercepted.call, self.intercepted.configs[config].config
        return TritonVariants(call, own, _compilation_of) if call and self.is_replayable else None

    def structure(self, candidate: Candidate) -> Safety:
        if not self.is_replayable:  # then only the compiler's options are turned
            return Safety("schedule_only")
        return facts_of(self._retiling(candidate), self.call(Candidate(candidate.base)))

    def looks_like_width(self, step: Candidate) -> bool:
        if any(change.axes or change.loops for change in self._retiling(step).steps):
            return False
        written = self.call(Candidate(step.base)).named
        return any(is_size_of_data(name, written) for name, _ in step.changes)

    def compare(self, candidate: Candidate, cache: FootprintCache) -> Safety:
        # This copies the descriptors, which the candidate's hook changes.
        original = self.call(Candidate(candidate.base)).with_tensors(lambda tensor: tensor)
        if original.keywords.get("warmup"):
            return Safety("unknown", "a warm-up has no tensors to run on")
        experiment = Experiment(original, self.changed_call(candidate), self._retiling(candidate))
        return experiment.conclude(cache, f"{self.configs[candidate.base].key} {self.kernel(candidate).key}")

    def work(self, candidate: Candidate, code: str) -> Work:
        call = self.intercepted.configs[candidate.base].call
        if call is None or call.keywords.get("warmup") or self.intercepted.warmup:
            raise UnmodelledError("it is compiled here without being launched, so its grid is not known")
        try:
            call = self.changed_call(candidate) if self.is_replayable else call
        except GridError as error:
            raise UnmodelledError(str(error)) from None
        return work_of(code, bound_arguments(call), self.kernel(candidate).request.constants, grid_of(call))

    def describe(self, candidate: Candidate, fix: Fix, launch: Launch) -> Fix:
        """The setting gets the names that a config shows, and the values that heuristics derive."""
        call, config = self.intercepted.call, self.intercepted.configs[candidate.base].config
        changed = self.kernel(candidate).request
        shown = {*launch.configs[candidate.base].setting, *fix.changed_from}
        values = {**fix.setting, **{name: value for name, value in changed.constants.items() if type(value) is int}}
        fix = replace(fix, setting={name: values[name] for name in fix.setting if name in shown})
        if call and self.is_replayable:
            retiling = self._retiling(candidate)
            recipe = edits.recipe(call, config, fix, launch, retiling, self.configs[0].request, changed)
            wiring = edits.wiring(call, config, fix, retiling, self._grid(candidate))
            fix = replace(fix, wiring=wiring, recipe=recipe)
        else:
            retiling = Retiling(())
            fix = replace(fix, wiring=edits.wiring(call, config, fix, retiling, ()))
        return replace(fix, edits=tuple(edits.edits(config, fix, launch, retiling)))

    def effects(self) -> Effects | None:
        call = self.intercepted.configs[0].call
        if call is None:
            given = {str(number): value for number, value in enumerate(self.intercepted.arguments)}
            return Effects(self.name, given, given.keys(), (), follows_addresses=True) if given else None
        code, roles = call.layer.fn.__code__, roles_of(call.layer)
        place, constants = f"{code.co_filename}:{code.co_firstlineno}", self.configs[0].request.constants
        return Effects(place, call.named, roles.written, constants, roles.follows_addresses)

    def interpreter(self) -> Callable[[Sequence[Any], float], None]:
        own = self.intercepted
        first = own.configs[0].call
        if first is None:
            return super().interpreter()
        winner = own.winners.possible[0] if own.winners else None  # the script may lay out results by its tiles

        def interpret(storages: Sequence[Any], seconds: float) -> None:
            is_other = winner is not None and winner is not own.configs[0].config and self.is_replayable
            call = descend(own.call, winner, {}) if own.call and is_other else first
            interpreter.interpret(call, storages, seconds)

        return interpret

    def rehearsal(self) -> Callable[[], float]:
        first = self.intercepted.configs[0]
        return interpreter.rehearsal(first.call, first.grid) if first.call else super().rehearsal()

    def launcher(self, candidate: Candidate, fix: Fix | None, loader: TritonLoader) -> Launcher | None:
        own, bound = self.intercepted, self.intercepted.configs[candidate.base]
        if fix and fix.recipe:
            with launcher_shims.resets_unspent(own.tuner if self._is_copy else None):
                return loader.edited_launcher(own.call, fix.recipe) if own.call else None
        self.is_replayable = False  # a fix with no recipe turns only the compiler's options
        # A config that was not the last to be bound needs its hook run again.
        has_stale_hook = len(own.configs) > 1 and bound.config and bound.config.pre_hook
        call = self.call(candidate) if own.call and (has_stale_hook or not bound.call) else bound.call
        if call is None:
            return None
        if own.tuner and bound.config:
            own.tuner.best_config = launcher_shims.changed_config(bound.config, dict(candidate.changes))
        return loader.launcher(self.kernel(candidate), call)

    def with_tensors(self, copy: Callable[[Any], Any]) -> "TritonLaunch":
        own = self.intercepted
        configs = [replace(bound, call=bound.call and bound.call.with_tensors(copy)) for bound in own.configs]
        copied = replace(own, call=own.call and own.call.with_tensors(copy), configs=configs)
        return type(self)(copied, self._options, is_copy=True)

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

    def changed_call(self, candidate: Candidate) -> Call:
        """Returns the same call with the grid that the changed tiles need, or raises GridError."""
        retiling = self._retiling(candidate) if candidate.changes else Retiling(())
        if retiling.objections or not retiling.steps:
            return self.call(candidate)
        grid, call = grid_of(self.call(Candidate(candidate.base))), self.call(candidate)
        return replace(call, keywords={**call.keywords, "grid": retiling.grid(grid, bound_arguments(call))})

    def kernel(self, candidate: Candidate) -> TritonCompilation:
        if not candidate.changes:
            return self.configs[candidate.base]
        if self.is_replayable:
            return self._bind(candidate)
        request = self.configs[candidate.base].request.with_options(dict(candidate.changes))
        return TritonCompilation.of(request, self._options)

    def _is_pruned(self, candidate: Candidate) -> bool:
        """Tells whether the author's own `early_config_prune` rules this tile out."""
        tuner, call = self.intercepted.tuner, self.intercepted.call
        base = self.intercepted.configs[candidate.base].config
        if not (call and base and getattr(tuner, "early_config_prune", None)):
            return False
        config = launcher_shims.changed_config(base, dict(candidate.changes))
        if config.kwargs == base.kwargs:
            return False
        reached = self.call(Candidate(candidate.base))
        positional = dict(zip(tuner.arg_names, call.arguments, strict=False))
        keywords = {name: value for name, value in reached.keywords.items() if name not in base.kwargs}
        try:
            kept = launcher_shims.early_prune(tuner, [base, config], positional, keywords)
        except Exception:
            return False
        return not any(other.kwargs == config.kwargs for other in kept)

    def _bind(self, candidate: Candidate) -> TritonCompilation:
        with capture.muted():
            return _compilation_of(self.call(candidate))

    @property
    def _autotuned(self) -> list[str]:
        return list(dict.fromkeys(name for one in self.intercepted.configs if one.config for name in one.config.kwargs))

    def _shown_configs(self, configs: Sequence[BoundConfig]) -> tuple[Config, ...]:
        tiles = self._autotuned or self.integer_constexprs(self.roles.shapes)
        names = [*tiles, *self.integer_constexprs({*self._options.tune, *self.roles.depths})]
        return tuple(Config(_setting(bound, names)) for bound in configs)

    def _retiling(self, candidate: Candidate) -> Retiling:
        base = Candidate(candidate.base)
        return Retiling.of(lambda changes: self.call(base.changed(**changes)), dict(candidate.changes))

    def integer_constexprs(self, names: set[str]) -> list[str]:
        """Returns those of `names` that are integer constexprs, in the kernel's order."""
        constants = self.configs[0].request.constants
        return [name for name in self._constexprs if name in names and type(constants.get(name)) is int]

    @property
    def _constexprs(self) -> list[str]:
        return constexpr_names(self.function) if self.function else []

    def _shared_constants(self) -> Setting:
        first, *others = (kernel.request.constants for kernel in self.configs)
        shown = {name: plain(first[name]) for name in self._constexprs if name in first}
        return {name: value for name, value in shown.items() if all(plain(o.get(name)) == value for o in others)}


def _compilation_of(call: Call) -> TritonCompilation:
    with capture.muted():
        kernel = call.layer.run(*call.arguments, **{**call.keywords, "warmup": True})
    compilation: TritonCompilation = kernel.compilation
    return compilation


def overflow_error(excess: Excess) -> Exception:
    error: Exception = OutOfResources(excess.required, excess.available, excess.resource.replace("_", " "))
    return error


def _setting(bound: BoundConfig, names: Sequence[str]) -> Setting:
    request = bound.kernel.request
    values = {**request.options, **(bound.config.kwargs if bound.config else {}), **request.constants}
    unusual = [name for name, usual in (("num_ctas", 1), ("maxnreg", None)) if values.get(name, usual) != usual]
    return {name: plain(values[name]) for name in (*names, *TritonLaunch.schedule, *unusual) if name in values}


def _fp32_inputs(call: Call | None, roles: Roles) -> list[tuple[str, ...]]:
    """Returns the large fp32 tensors, and then all, since small statistics and scales stay fp32 in 16-bit models."""
    tensors = {name: tensor for name, value in (call.named if call else {}).items() for tensor in tensors_of([value])}
    inputs = {name: tensor for name, tensor in tensors.items() if name not in roles.written} or tensors
    largest = max((tensor.numel() for tensor in inputs.values()), default=0)
    wide = {name: tensor.numel() for name, tensor in tensors.items() if str(tensor.dtype) == "torch.float32"}
    large = tuple(name for name, size in wide.items() if size * 16 >= largest)
    return list(dict.fromkeys([large, tuple(wide)])) if inputs.keys() & large else []
