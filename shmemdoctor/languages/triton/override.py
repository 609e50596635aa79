"""Sends the launches that one entry of a fixes file reaches to its setting, each with the grid that its tiles need.

Whether the entry reaches a launch is decided once for each specialization, by `Admission`. Working out the
specialization at every launch would cost more than the launch. So the changed call goes to a private copy of the JIT
function that compiles only what was admitted, and Triton's own cache remembers the decision.
"""

import contextlib
import copy
import functools
import inspect
import uuid
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NoReturn

import triton
from triton.runtime.autotuner import Autotuner

from shmemdoctor.analysis.verdicts import fits
from shmemdoctor.healing.telling import Message, Text
from shmemdoctor.languages.interface import Measure
from shmemdoctor.languages.stored_fixes import tell_of_use
from shmemdoctor.languages.triton import compiler_shims, launcher_shims
from shmemdoctor.languages.triton.compilation import TritonCompilation, healing_of
from shmemdoctor.languages.triton.compiler_shims import Request, arch_of, current_limit, current_target
from shmemdoctor.languages.triton.edits import constexprs_of, sizes_of
from shmemdoctor.languages.triton.followers import Steering
from shmemdoctor.languages.triton.kernel_source import roles_of, specialization_of
from shmemdoctor.languages.triton.launcher_shims import (
    Call,
    OtherLaunchError,
    Route,
    config_keywords,
    descend,
    layers_of,
    private_copy,
)
from shmemdoctor.languages.triton.tiles.grids import GridError
from shmemdoctor.languages.triton.tiles.memory import Overlap, overlaps_of
from shmemdoctor.languages.triton.tiles.retiling import Retiling
from shmemdoctor.languages.triton.tiles.surroundings import stores_in_a_loop
from shmemdoctor.model import Device, Footprint, Recipe
from shmemdoctor.model.footprint import LAUNCH_OPTIONS
from shmemdoctor.store.fixes import EditEntry

Tell = Callable[[EditEntry], None]
_descend = functools.partial(descend, runs_hook=False)  # the author's hook may change the real tensors


class _UndecidedError(Exception):
    """Carries a request out of Triton's launcher, before anything is compiled or cached."""

    def __init__(self, request: Request | None = None) -> None:
        self.request = request


class _NotAdmitted:
    """Stands in Triton's cache for every other specialization. Any use of it is a launch that must go the usual way."""

    def __getattr__(self, name: str) -> NoReturn:
        if name == "result" or name.startswith("__"):
            raise AttributeError(name)
        raise OtherLaunchError


_NOT_ADMITTED = _NotAdmitted()


def is_guarded(function: Any) -> bool:
    return hasattr(function, "shmemdoctor_admitted")


def guard(request: Request) -> _NotAdmitted | None:
    is_admitted = request.function.shmemdoctor_admitted.get(specialization_of(request))
    if is_admitted is None:
        raise _UndecidedError(request)
    return None if is_admitted else _NOT_ADMITTED


class Admission:
    """Decides, for each specialization of a kernel, whether one entry is applied to it."""

    def __init__(self, function: Any, entry: EditEntry, measure: Measure, taken: tuple[str, ...], tell: Tell) -> None:
        """Other entries were found for the launches with the digests in `taken`, and suit them better."""
        self._entry, self._recipe, self._measure, self._taken = entry, entry.recipe, measure, taken
        self._tell = tell
        self.function, self._undecided = private_copy(function), private_copy(function)
        self.function.shmemdoctor_admitted, self._undecided.shmemdoctor_admitted = {}, {}
        self.complaints: list[Text] = []
        """These are said only if no other entry takes the launch."""

    def decide(self, call: Call, base: Any, configs: Sequence[Any], derived: dict[str, Any]) -> Retiling | None:
        """Returns what the change means for this call, or None if it is refused.

        The call may use `configs`. The host would give it the `derived` values with the change.
        """
        entry, recipe = self._entry, self._recipe
        is_read = recipe.reach != "launch" and not recipe.leads  # the others were not made from the kernel's code
        retiling = self._retiling(call, base) if is_read else Retiling(())
        changed = self._request(_descend(call, base, recipe.change | derived))
        specialization = specialization_of(changed)
        is_own = specialization.startswith(recipe.specialization)
        is_other = not is_own and recipe.reach == "kernel"

        is_needless = is_other and (self._is_taken(call, configs) or not self._fails(call, configs))
        if is_needless or (entry.heal_first and self._has_heal(call, base)):
            self.function.shmemdoctor_admitted[specialization] = False
            return None

        is_same_arch = arch_of(changed.target) == entry.arch
        # An earlier release may have stored what the reading now objects to.
        is_sound = recipe.reach == "sizes" or not retiling.objections
        is_admitted = is_same_arch and is_sound and (is_own or (is_other and self._also_serves(changed, retiling)))
        self.function.shmemdoctor_admitted[specialization] = is_admitted
        if not is_admitted:
            self._complain()
            return None
        self._tell(entry)
        return retiling

    def bears(self, overlaps: Sequence[Overlap], call: Call, base: Any, *, deepens: bool) -> bool:
        """Tells whether the entry also holds for a call whose arguments share memory, which no specialization shows."""
        if self._recipe.leads:
            is_borne = {*map(str, overlaps)} <= {*self._recipe.tested}
        else:
            is_borne = self._is_covered(self._retiling(call, base))
        if is_borne and not (deepens and stores_in_a_loop(self.function)):
            return True
        self._complain()
        return False

    def _retiling(self, call: Call, base: Any) -> Retiling:
        changes = {name: int(value or 0) for name, value in self._recipe.change.items()}
        return Retiling.of(functools.partial(_descend, call, base), changes)

    def _is_covered(self, retiling: Retiling) -> bool:
        return not retiling.objections and retiling.doubts <= set(self._recipe.tested)

    def _complain(self) -> None:
        self.complaints.append(Message.FIX_WITHOUT_EVIDENCE.text(change=self._entry.change, kernel=self._recipe.kernel))

    def _also_serves(self, changed: Request, retiling: Retiling) -> bool:
        """Tells whether the entry's evidence holds for another specialization, and that one then fits."""
        if (self._recipe.tested or self._recipe.leads) and not self._has_own_constexprs(changed):
            return False
        return self._is_covered(retiling) and changed.dtypes == self._recipe.dtypes and self._works(changed)

    def _has_own_constexprs(self, changed: Request) -> bool:
        """An entry of an earlier release has no digest of them, so it must list each one."""
        recipe = self._recipe
        if recipe.constexprs:
            return recipe.constexprs == constexprs_of(changed)
        listed = {**recipe.config, **recipe.when, **recipe.change}
        names = launcher_shims.constexpr_names(changed.function)
        return all(name in listed and listed[name] == changed.constants.get(name) for name in names)

    def _request(self, call: Call) -> Request:
        try:
            self._undecided.run(*call.arguments, **{**call.keywords, "warmup": True, "grid": (1,)})
        except _UndecidedError as caught:
            if caught.request:
                return caught.request
        raise OtherLaunchError

    def _is_taken(self, call: Call, configs: Sequence[Any]) -> bool:
        written = (self._request(_descend(call, config, {})) for config in configs)
        return bool(self._taken) and any(specialization_of(request).startswith(self._taken) for request in written)

    def _fails(self, call: Call, configs: Sequence[Any]) -> bool:
        """Tells whether the launch as written would fail: with every config, or by crashing the compiler with one."""
        requests = (self._request(_descend(call, config, {})) for config in configs)
        if not self._recipe.crashes:
            return not any(map(self._works, requests))
        footprints = [self._footprint(request) for request in requests]
        is_broken = any(one.problem and one.problem.kind in ("error", "crash") for one in footprints)
        return is_broken or not any(fits(one, self._device()) for one in footprints)

    def _has_heal(self, call: Call, config: Any) -> bool:
        written = self._compilation(self._request(_descend(call, config, {})))
        # An entry of format 1 does not give the limit.
        healing = healing_of(written, replace(self._device(), shared_memory=self._entry.limit or current_limit()), None)
        return healing is not None and self._measure(healing, "binary").heal is not None

    def _compilation(self, request: Request) -> TritonCompilation:
        return TritonCompilation.keyed(request, getattr(request.target, "warp_size", 32), uuid.uuid4().hex)

    def _works(self, request: Request) -> bool:
        return fits(self._footprint(request), self._device())

    def _footprint(self, request: Request) -> Footprint:
        compilation = self._compilation(request)
        footprint = self._measure(compilation, "allocation")
        is_enough = not self._recipe.crashes or not fits(footprint, self._device())
        return footprint if is_enough else self._measure(compilation, "binary")

    def _device(self) -> Device:
        columns = 576 if self._entry.arch == "sm_107" else 512  # as Triton's own check has it
        return Device("", self._entry.arch, self._entry.limit, tensor_memory_columns=columns)


class _RegriddedKernel:
    """Wraps the compiled kernel that a changed launch returns, so that a host which keeps it never uses a stale grid.

    The host sees the author's tiles, and so computes the author's grid, which `regrid` turns into the right one.
    """

    def __init__(self, kernel: Any, recipe: Recipe, regrid: Callable[[Any, Sequence[Any]], tuple[int, ...]]) -> None:
        self._kernel, self._recipe, self._regrid = kernel, recipe, regrid

    def __getitem__(self, grid: Any) -> Callable[..., Any]:
        return lambda *arguments, **options: self._kernel[self._regrid(grid, arguments)](*arguments, **options)

    def run(self, *arguments: Any) -> Any:
        # The grid, then the stream, the function, two kinds of metadata and two hooks.
        return self._kernel.run(*self._regrid(arguments[:3], arguments[9:]), *arguments[3:])

    c_wrapper = run

    @property
    def src(self) -> Any:
        source = copy.copy(self._kernel.src)
        names = source.fn.arg_names
        was = {key: value for name, value in self._recipe.was.items() if name in names for key in _keys(name, names)}
        source.constants = {key: was.get(key, value) for key, value in source.constants.items()}
        return source

    def __getattr__(self, name: str) -> Any:
        return getattr(self._kernel, name)


def _keys(name: str, names: Sequence[str]) -> tuple[object, ...]:
    """Triton's releases key a constant by its name, its index or its path."""
    return name, names.index(name), (names.index(name),)


class _ExpectedValues:
    """Tells quickly whether a call has these values, whether it passes them or relies on their defaults."""

    def __init__(
        self, values: Mapping[str, Any], defaults: Mapping[str, Any], function: Any, may_exceed: str = ""
    ) -> None:
        self._may_exceed = may_exceed
        self._checks = [
            (name, launcher_shims.position_of(name, function), value, defaults.get(name, value))
            for name, value in values.items()
        ]

    def holds(self, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> bool:
        count = len(arguments)
        for name, position, value, default in self._checks:
            given = arguments[position] if position < count else keywords.get(name, default)
            if given != value and not (name == self._may_exceed and (given or 0) > value):
                return False
        return True


class Override:
    """Launches one kernel with the setting of one entry. `layer` is the kernel as the program calls it."""

    def __init__(
        self, layer: Any, entry: EditEntry, measure: Measure, taken: tuple[str, ...], tell: Tell = tell_of_use
    ) -> None:
        recipe = entry.recipe
        *wrappers, function = layers_of(layer)
        self._layer, self._recipe = layer, recipe
        self.admission = Admission(function, entry, measure, taken, tell)
        self._function, self._names = self.admission.function, function.arg_names
        self._constexprs = launcher_shims.constexpr_names(function)
        self._before_run = getattr(function, "pre_run_hooks", [])

        self._tuner = next((one for one in wrappers if isinstance(one, Autotuner)), None)
        self._base = self._tuner and _config_with(recipe.config, self._tuner)
        self._best = self._base and launcher_shims.changed_config(self._base, recipe.change)
        self._route = Route(layer, self._base, recipe.change, recipe.was)
        self._steering = Steering(recipe) if recipe.leads else None
        self._prunes = bool(getattr(self._tuner, "early_config_prune", None))
        self._resets = bool(self._tuner and launcher_shims.resets(self._tuner))

        defaults = _defaults_of_call(layer, self._base)
        # A call with yet more stages than an entry has lowered needs it all the more.
        stages, own_stages = (int(values.get("num_stages") or 0) for values in (recipe.change, recipe.was))
        lowers = recipe.reach == "kernel" and stages < own_stages
        self._was = _ExpectedValues(recipe.was, defaults, function, may_exceed="num_stages" if lowers else "")
        self._when = _ExpectedValues(recipe.when, defaults, function)
        self._roles = roles_of(function)
        tiles = set(self._constexprs) - self._roles.depths
        self._regrids = recipe.reach != "launch" and not recipe.leads and not tiles.isdisjoint(recipe.change)
        # More stages are safe only in code that was read for them, and other constexprs may select other code.
        raised = {name for name, value in recipe.change.items() if int(value or 0) > int(recipe.was[name] or 0)}
        self._deepens = bool(raised - {"num_warps"})

        self._retilings: dict[object, Retiling | None] = {}
        self._borne: dict[object, bool] = {}
        self._following_grids: dict[object, bool] = {}
        self._surviving: dict[str, list[Any]] = {}

    def matches(self, arguments: tuple[Any, ...], keywords: dict[str, Any], is_exact: bool) -> bool:
        """Tells whether the call has the author's values, and with `is_exact` the fixed launch's other constexprs."""
        if not is_exact and (self._recipe.reach != "kernel" or self._deepens):
            return False
        return self._was.holds(arguments, keywords) and self._when.holds(arguments, keywords) == is_exact

    def launch(self, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        """The author's hooks may change tensors, so they run once it is sure that this entry takes the launch."""
        has_hook = bool(self._base and self._base.pre_hook)
        if has_hook and any(hasattr(value, "block_shape") for value in (*arguments, *keywords.values())):
            self._reset(arguments, keywords)
            self._route.follow(arguments, keywords)  # the hook sets the descriptors, on which the decision depends
            has_hook = False
        if not (has_hook or self._resets or self._before_run):
            return self._decided(arguments, keywords, is_dry=False)
        self._decided(arguments, keywords, is_dry=True)
        self._reset(arguments, keywords)
        return self._launch(arguments, keywords, runs_hook=has_hook)

    def _reset(self, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> None:
        if self._resets:
            changed, final = self._route.follow(arguments, keywords, runs_hook=False)
            launcher_shims.reset_if_new(self._tuner, arguments, Call(self._function, changed, final).named)

    def _decided(self, arguments: tuple[Any, ...], keywords: dict[str, Any], *, is_dry: bool) -> Any:
        try:
            return self._launch(arguments, keywords, is_dry=is_dry)
        except _UndecidedError:
            call = Call(self._layer, arguments, keywords)
            changed, final = self._route.follow(arguments, keywords, runs_hook=False)
            key = self._key(launcher_shims.bound_arguments(Call(self._function, changed, final)))
            configs = self._configs(arguments, final) if self._tuner else [None]
            retiling = self.admission.decide(call, self._base, configs, self._derived(arguments, keywords))
            self._retilings[key] = retiling or self._retilings.get(key)
        return self._launch(arguments, keywords, is_dry=is_dry)

    def _launch(
        self, arguments: tuple[Any, ...], keywords: dict[str, Any], *, is_dry: bool = False, runs_hook: bool = False
    ) -> Any:
        """A dry launch only shows whether the entry takes it."""
        recipe = self._recipe
        if recipe.sizes and recipe.sizes != sizes_of(_descend(Call(self._layer, arguments, keywords), self._base, {})):
            raise OtherLaunchError
        route = self._route
        if self._steering:
            route = Route(self._layer, self._base, recipe.change | self._derived(arguments, keywords), recipe.was)
        changed, final = route.follow(arguments, keywords, runs_hook=runs_hook)
        if recipe.reach == "kernel" and (self._regrids or self._deepens or recipe.leads):
            self._check_overlaps(arguments, keywords, {**dict(zip(self._names, changed, strict=False)), **final})
        if recipe.grid_follows and not self._grid_follows(changed, final):
            raise OtherLaunchError
        if self._prunes and config_keywords(self._base) not in map(config_keywords, self._configs(arguments, final)):
            raise OtherLaunchError
        if self._regrids:
            final["grid"] = functools.partial(self._grid, final["grid"])
        if is_dry:
            return self._try(changed, final)
        for hook in self._before_run:
            hook(*changed, **{name: value for name, value in final.items() if name not in ("grid", "warmup")})
        kernel = self._function.run(*changed, **final)
        if kernel is _NOT_ADMITTED:  # a warm-up, which launches nothing
            raise OtherLaunchError
        if self._tuner:
            self._tuner.best_config = self._best
        if self._regrids or recipe.grid_follows or recipe.leads:
            named = Call(self._function, changed, final).named
            constants = {name: named[name] for name in self._constexprs if name in named}
            return _RegriddedKernel(kernel, recipe, functools.partial(self._grid_of_handle, constants))
        return kernel

    def _derived(self, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> dict[str, Any]:
        call = Call(self._layer, arguments, keywords)
        return self._steering.changes(call, _descend(call, self._base, {})) if self._steering else {}

    def _check_overlaps(self, arguments: tuple[Any, ...], keywords: dict[str, Any], named: Mapping[str, Any]) -> None:
        if overlaps := overlaps_of(self._roles, named):
            key, call = (overlaps, self._key(named)), Call(self._layer, arguments, keywords)
            if key not in self._borne:
                self._borne[key] = self.admission.bears(overlaps, call, self._base, deepens=self._deepens)
            if not self._borne[key]:
                raise OtherLaunchError

    def _try(self, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> None:
        if self._function.run(*arguments, **{**keywords, "warmup": True}) is _NOT_ADMITTED:
            raise OtherLaunchError
        if self._regrids and not keywords.get("warmup"):  # a grid that cannot be converted refuses it too
            launcher_shims.grid_of(Call(self._function, arguments, keywords))

    def _key(self, bound: Mapping[str, Any]) -> object:
        key = tuple(map(bound.get, self._constexprs))
        try:
            hash(key)
            return key
        except TypeError:
            return repr(key)

    def _grid(self, given: Any, bound: dict[str, Any]) -> Any:
        """Triton calls this in place of the author's grid, with the changed launch's arguments."""
        key = self._key(bound)
        if key not in self._retilings:
            raise _UndecidedError
        retiling = self._retilings[key]
        if retiling is None:
            raise OtherLaunchError
        if retiling.objections:  # the code was not understood, and the tile was vouched for with the author's own grid
            return given(bound) if callable(given) else given
        written = given({**bound, **self._recipe.was}) if callable(given) else given
        try:
            return retiling.grid(launcher_shims.padded(written), bound)
        except GridError as error:
            self.admission.complaints.append(Message.FIX_WITHOUT_GRID.text(kernel=self._recipe.kernel, error=error))
            raise OtherLaunchError from None

    def _grid_of_handle(self, constants: dict[str, Any], grid: Any, arguments: Sequence[Any]) -> tuple[int, ...]:
        names = self._names
        if len(arguments) != len(names):
            names = [name for name in names if name not in self._constexprs]
        given = dict(zip(names, arguments, strict=False))
        bound = launcher_shims.bound_arguments(Call(self._function, (), given | constants))
        retiling = self._retilings.get(self._key(bound))
        # With an autotuner, the host may have computed its grid from `best_config`, which shows the new tile.
        if self._regrids and self._recipe.reach == "kernel" and retiling and not (self._tuner and retiling.axes):
            with contextlib.suppress(GridError):
                return retiling.grid(launcher_shims.padded(grid), bound)
        raise RuntimeError(
            f"shmemdoctor changed a tile of {self._recipe.kernel}, and cannot tell which grid its compiled handle "
            "needs: launch the kernel itself, or make the change in its source"
        )

    def _grid_follows(self, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> bool:
        """Tells whether the author's grid is computed from the changed tiles, as an entry of format 1 requires.

        Such an entry was not made from the kernel's code, so no grid is converted for it. Only a launch shows its grid.
        """
        grid = keywords["grid"]
        if not callable(grid):
            return False
        code = getattr(grid, "__code__", None)
        if code is None or not self._following_grids.get(code):
            call = Call(self._function, arguments, keywords)
            self._following_grids[code] = all(
                launcher_shims.grid_follows(call, name) for name in self._recipe.grid_follows
            )
        return self._following_grids[code]

    def _configs(self, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> list[Any]:
        """The author may rule configs out for some sizes. Like the autotuner, this asks once for each key."""
        tuner: Any = self._tuner
        if not self._prunes:
            return list(tuner.configs)
        positional = dict(zip(tuner.arg_names, arguments, strict=False))
        key = str([positional.get(name, keywords.get(name)) for name in launcher_shims.key_names(tuner)])
        if key not in self._surviving:
            chosen, was = config_keywords(self._base), self._recipe.was
            given = {name: was.get(name, value) for name, value in keywords.items() if name not in chosen}
            self._surviving[key] = launcher_shims.early_prune(tuner, tuner.configs, positional, given)
        return self._surviving[key]


def _config_with(setting: dict[str, Any], tuner: Any) -> Any:
    """Returns the autotune config that an entry changes."""
    for config in tuner.configs:
        chosen = config_keywords(config)
        if all(chosen.get(name) == value or str(chosen.get(name)) == value for name, value in setting.items()):
            return config
    # An autotuner's subclass may have taken it from a table of its own.
    options = {name: value for name, value in setting.items() if name in LAUNCH_OPTIONS}
    return triton.Config({name: value for name, value in setting.items() if name not in options}, **options)


def _defaults_of_call(layer: Any, config: Any) -> dict[str, Any]:
    """Returns the values that a call gets by leaving them out, unless the config or a heuristic sets them."""
    parameters = inspect.signature(layers_of(layer)[-1].fn).parameters.values()
    defaults = compiler_shims.default_options(current_target())
    defaults |= {one.name: one.default for one in parameters if one.default is not one.empty}
    call = Call(layer, (), {})
    return {name: value for name, value in defaults.items() if launcher_shims.origin_of(call, config, name) == "call"}
