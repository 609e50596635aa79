"""Sends the launches that one fix reaches to its working setting, each with the grid that its tiles need.

Wraps the compiled kernel that a fixed launch returns, so that a host which launches it never uses a stale grid.

Lets a kernel's heuristics run once for each launch, although an edit must ask them more often than that.

A heuristic may draw a seed, or count. It is only asked again where a value that it has read is another.
"""

import contextlib
import copy
import functools
import inspect
import threading
from collections import UserDict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import triton
from triton.runtime.autotuner import Autotuner, Heuristics

from shmemdoctor.languages.interface import Measure
from shmemdoctor.languages.triton import compiler_shims, launcher_shims
from shmemdoctor.languages.triton.admission import REFUSED, Admission, UndecidedError
from shmemdoctor.languages.triton.compiler_shims import current_target
from shmemdoctor.languages.triton.edits import sizes_of
from shmemdoctor.languages.triton.launcher_shims import Call, OtherLaunchError, Route, config_keywords, layers_of
from shmemdoctor.languages.triton.roles import roles_of
from shmemdoctor.languages.triton.tiles.grids import GridError
from shmemdoctor.languages.triton.tiles.retiling import Retiling
from shmemdoctor.model import Recipe
from shmemdoctor.model.footprint import LAUNCH_OPTIONS
from shmemdoctor.store.fixes import Entry


class Handle:
    """The host sees the author's tiles, and so computes the author's grid, which `regrid` turns into the right one."""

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
        source, names = copy.copy(self._kernel.src), self._kernel.src.fn.arg_names
        was = {key: value for name, value in self._recipe.was.items() if name in names for key in _keys(name, names)}
        source.constants = {key: was.get(key, value) for key, value in source.constants.items()}
        return source

    def __getattr__(self, name: str) -> Any:
        return getattr(self._kernel, name)


def _keys(name: str, names: Sequence[str]) -> tuple[object, ...]:
    """Triton's releases key a constant by its name, its index or its path."""
    return name, names.index(name), (names.index(name),)


class _Expected:
    """Tells quickly whether a call has these values, whether it passes them or relies on their defaults."""

    def __init__(self, values: Mapping[str, Any], defaults: Mapping[str, Any], function: Any) -> None:
        self._checks = [(k, launcher_shims.position_of(k, function), v, defaults.get(k, v)) for k, v in values.items()]

    def holds(self, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> bool:
        count = len(arguments)
        for name, position, value, default in self._checks:
            if (arguments[position] if position < count else keywords.get(name, default)) != value:
                return False
        return True


class Override:
    def __init__(self, layer: Any, entry: Entry, measure: Measure, on_use: Callable[[Entry], object]) -> None:
        self._layer, self._recipe = layer, entry.recipe
        recipe, (*wrappers, function) = entry.recipe, launcher_shims.layers_of(layer)
        self._tuner = next((one for one in wrappers if isinstance(one, Autotuner)), None)
        self._base = self._tuner and (listed_config(self._tuner, recipe.config) or _own_config(recipe.config))
        self._best = self._base and launcher_shims.changed_config(self._base, recipe.change)
        self._route = Route(layer, self._base, recipe.change, recipe.was)
        self.admission = Admission(function, entry, measure, on_use)
        self._function, self._names = self.admission.function, function.arg_names
        self._constexprs = [self._names[index] for index in function.constexprs]
        parameters = inspect.signature(function.fn).parameters.values()
        defaults = compiler_shims.default_options(current_target())
        defaults |= {one.name: one.default for one in parameters if one.default is not one.empty}
        given = (name for name in defaults if launcher_shims.origin_of(Call(layer, (), {}), self._base, name) == "call")
        defaults = {name: defaults[name] for name in given}
        self._was, self._when = (_Expected(values, defaults, function) for values in (recipe.was, recipe.when))
        tiles = set(self._constexprs) - roles_of(function).depths
        self._regrids = recipe.reach != "launch" and not tiles.isdisjoint(recipe.change)
        # More stages are safe only in code that was read for them, and other constexprs may select other code.
        self._deepens = any(
            int(new or 0) > int(recipe.was[k] or 0) for k, new in recipe.change.items() if k != "num_warps"
        )
        self._retilings: dict[object, Retiling | None] = {}
        self._grids: dict[object, bool] = {}
        self._surviving: dict[str, list[Any]] = {}
        self._prunes = bool(getattr(self._tuner, "early_config_prune", None))
        self._resets = bool(self._tuner and launcher_shims.resets(self._tuner))
        self._before_run = getattr(function, "pre_run_hooks", [])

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
        except UndecidedError:
            call = Call(self._layer, arguments, keywords)
            changed, final = self._route.follow(arguments, keywords, runs_hook=False)
            key = self._key(launcher_shims.bound_arguments(Call(self._function, changed, final)))
            retiling = self.admission.decide(
                call, self._base, self._configs(arguments, final) if self._tuner else [None]
            )
            self._retilings[key] = retiling or self._retilings.get(key)
        return self._launch(arguments, keywords, is_dry=is_dry)

    def _launch(
        self, arguments: tuple[Any, ...], keywords: dict[str, Any], *, is_dry: bool = False, runs_hook: bool = False
    ) -> Any:
        """A dry launch only shows whether the entry takes it."""
        recipe = self._recipe
        if recipe.sizes and recipe.sizes != sizes_of(
            launcher_shims.descend(Call(self._layer, arguments, keywords), self._base, {}, runs_hook=False)
        ):
            raise OtherLaunchError
        changed, final = self._route.follow(arguments, keywords, runs_hook=runs_hook)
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
        if kernel is REFUSED:  # a warm-up, which launches nothing
            raise OtherLaunchError
        if self._tuner:
            self._tuner.best_config = self._best
        if self._regrids or recipe.grid_follows:
            named = Call(self._function, changed, final).named
            return Handle(
                kernel,
                recipe,
                functools.partial(self._grid_of_handle, {k: named[k] for k in self._constexprs if k in named}),
            )
        return kernel

    def _try(self, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> None:
        if self._function.run(*arguments, **{**keywords, "warmup": True}) is REFUSED:
            raise OtherLaunchError
        if self._regrids and not keywords.get("warmup"):
            launcher_shims.grid_of(
                Call(self._function, arguments, keywords)
            )  # a grid that cannot be converted refuses it too

    def _key(self, bound: Mapping[str, Any]) -> object:
        key = tuple(map(bound.get, self._constexprs))
        try:
            hash(key)
            return key
        except TypeError:
            return repr(key)

    def _grid(self, given: Any, bound: dict[str, Any]) -> Any:
        """Triton calls this in place of the author's grid, with the changed launch's arguments."""
        if (key := self._key(bound)) not in self._retilings:
            raise UndecidedError
        if (retiling := self._retilings[key]) is None:
            raise OtherLaunchError
        if retiling.objections:  # the code was not understood, and the tile was vouched for with the author's own grid
            return given(bound) if callable(given) else given
        try:
            return retiling.grid(
                launcher_shims.padded(given({**bound, **self._recipe.was}) if callable(given) else given), bound
            )
        except GridError as error:
            self.admission.complaints.append(f"the fix for {self._recipe.kernel} is not applied to a launch: {error}")
            raise OtherLaunchError from None

    def _grid_of_handle(self, constants: dict[str, Any], grid: Any, arguments: Sequence[Any]) -> tuple[int, ...]:
        names = (
            self._names if len(arguments) == len(self._names) else [n for n in self._names if n not in self._constexprs]
        )
        bound = launcher_shims.bound_arguments(
            Call(self._function, (), {**dict(zip(names, arguments, strict=False)), **constants})
        )
        retiling = self._retilings.get(self._key(bound))
        # With an autotuner, the host may have computed its grid from `best_config`, which shows the new tile.
        if self._recipe.reach == "kernel" and retiling and not (self._tuner and retiling.axes):
            with contextlib.suppress(GridError):
                return retiling.grid(launcher_shims.padded(grid), bound)
        raise RuntimeError(
            f"shmemdoctor changed a tile of {self._recipe.kernel}, and cannot tell which grid its compiled handle "
            "needs: launch the kernel itself, or make the change in its source"
        )

    def _grid_follows(self, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> bool:
        """The same kernel may be launched elsewhere with a fixed grid."""
        grid = keywords["grid"]
        if not callable(grid):
            return False
        code = getattr(grid, "__code__", None)
        if code is None or not self._grids.get(code):
            call = Call(self._function, arguments, keywords)
            self._grids[code] = all(launcher_shims.grid_follows(call, name) for name in self._recipe.grid_follows)
        return self._grids[code]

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


def listed_config(tuner: Any, setting: dict[str, Any]) -> Any:
    for config in tuner.configs:
        chosen = config_keywords(config)
        if all(chosen.get(name) == value or str(chosen.get(name)) == value for name, value in setting.items()):
            return config
    return None


def _own_config(setting: dict[str, Any]) -> Any:
    """An autotuner's subclass may have taken it from a table of its own."""
    options = {name: value for name, value in setting.items() if name in LAUNCH_OPTIONS}
    return triton.Config({name: value for name, value in setting.items() if name not in options}, **options)


_ABSENT = object()


class _Thread(threading.local):
    answers: list[tuple[object, dict[str, Any], Any]] | None = None
    """During a launch, this holds each heuristic that has run, what it has read, and its answer."""


_thread = _Thread()


class _Watched(UserDict[str, Any]):
    def __init__(self, arguments: dict[str, Any]) -> None:
        self.data = arguments
        self.read: dict[str, Any] = {}

    def __contains__(self, name: Any) -> bool:
        self.read[name] = self.data.get(name, _ABSENT)
        return name in self.data

    def __getitem__(self, name: str) -> Any:
        self.read[name] = self.data.get(name, _ABSENT)
        return self.data[name]

    def copy(self) -> Any:
        return dict(self)


def remember_answers(kernel: Any) -> bool:
    """Returns whether the kernel has any heuristics."""
    layers = [layer for layer in layers_of(kernel) if isinstance(layer, Heuristics)]
    for layer in layers:
        layer.values = {name: functools.partial(_answer, heuristic) for name, heuristic in layer.values.items()}
    return bool(layers)


@contextlib.contextmanager
def one_launch() -> Iterator[None]:
    before = _thread.answers
    _thread.answers = [] if before is None else before  # an inner layer of the kernel may have edits too
    try:
        yield
    finally:
        _thread.answers = before


def _answer(heuristic: Callable[[Any], Any], arguments: dict[str, Any]) -> Any:
    if _thread.answers is None:
        return heuristic(arguments)
    for asked, read, answer in _thread.answers:
        if asked is heuristic and all(_is_same(arguments.get(name, _ABSENT), value) for name, value in read.items()):
            return answer
    watched = _Watched(arguments)
    answer = heuristic(watched)
    _thread.answers.append((heuristic, watched.read, answer))
    return answer


def _is_same(one: Any, other: Any) -> bool:
    if type(one) in (int, bool, float, str):
        return type(one) is type(other) and one == other
    return one is other and not hasattr(one, "block_shape")  # a config's hook changes a descriptor in place
