"""Sends one launch to its working setting.

Working out a launch's specialization here would cost more than Triton's whole launch. So the changed call goes to a
private copy of the JIT function that can compile nothing but the proved specialization, and Triton's own cache decides.
"""

from collections.abc import Callable
from typing import Any, NoReturn

import triton
from triton.runtime.autotuner import Autotuner

from shmemdoctor.files.fixes import Entry
from shmemdoctor.languages.triton.compat.launcher import layers, tuning
from shmemdoctor.languages.triton.compat.launcher.functions import private_copy
from shmemdoctor.languages.triton.compat.launcher.layers import Call, OtherLaunchError, Route, config_keywords
from shmemdoctor.languages.triton.compat.requests import Request
from shmemdoctor.languages.triton.compat.target import arch_of
from shmemdoctor.languages.triton.source.identity import specialization_of


class Override:
    def __init__(
        self, layer: Any, entry: Entry, say: Callable[[str], object], on_stale: Callable[[str], object]
    ) -> None:
        self._entry, self._say, self._on_stale = entry, say, on_stale
        recipe, stack = entry.recipe, layers.layers_of(layer)
        self._tuner = next((one for one in stack if isinstance(one, Autotuner)), None)
        self._base = self._tuner and _listed_config(self._tuner, recipe.config)
        self._best = self._base and tuning.changed_config(self._base, recipe.change)
        self._route = Route(layer, self._base, recipe.change, recipe.was)
        self._function = private_copy(stack[-1])
        self._function.shmemdoctor_override = self
        self._expected = {**recipe.when, **recipe.was}
        self._names, self._values = tuple(self._expected), tuple(self._expected.values())
        arg_names = stack[-1].arg_names
        self._positions = sorted(
            (arg_names.index(name), self._expected[name]) for name in self._names if name in arg_names
        )
        self._grids: dict[object, bool] = {}
        self._survives: dict[str, bool] = {}
        self._prunes = bool(getattr(self._tuner, "early_config_prune", None))

    def is_likely(self, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> bool:
        """Tells whether the constexprs that the caller gives are those of the proved launch."""
        for position, value in self._positions:
            if position >= len(arguments):
                break
            if arguments[position] != value:
                return False
        return tuple(map(keywords.get, self._names, self._values)) == self._values

    def launch(self, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        changed, final = self._route.follow(arguments, keywords)
        if self._entry.recipe.grid_follows and not self._grid_follows(changed, final):
            raise OtherLaunchError
        if self._prunes and not self._base_survives(arguments, final):
            raise OtherLaunchError
        kernel = self._function.run(*changed, **final)
        if kernel is _REFUSED:  # a warm-up, which launches nothing
            raise OtherLaunchError
        if self._tuner:
            self._tuner.best_config = self._best
        return kernel

    def admits(self, request: Request) -> bool:
        entry, recipe = self._entry, self._entry.recipe
        change = ", ".join(f"{name} {recipe.was[name]} -> {value}" for name, value in recipe.change.items())
        if arch_of(request.target) == entry.arch and specialization_of(request).startswith(recipe.specialization):
            self._say(f"{recipe.kernel} is launched with {change}")
            return True
        self._on_stale(
            f"{change} is not applied to a launch of {recipe.kernel} that differs from the one it was proved for"
        )
        return False

    def _grid_follows(self, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> bool:
        """The same kernel may be launched elsewhere with a fixed grid."""
        grid = keywords["grid"]
        if not callable(grid):
            return False
        code = getattr(grid, "__code__", None)
        if code is None or not self._grids.get(code):
            call = Call(self._function, arguments, keywords)
            self._grids[code] = all(layers.grid_follows(call, name) for name in self._entry.recipe.grid_follows)
        return self._grids[code]

    def _base_survives(self, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> bool:
        """The author may rule the config out for some sizes. Like the autotuner, this asks once for each key."""
        tuner: Any = self._tuner
        positional = dict(zip(tuner.arg_names, arguments, strict=False))
        key = str([positional.get(name, keywords.get(name)) for name in tuning.key_names(tuner)])
        if key not in self._survives:
            chosen = config_keywords(self._base)
            given = {
                name: self._entry.recipe.was.get(name, value) for name, value in keywords.items() if name not in chosen
            }
            kept = tuning.early_prune(tuner, tuner.configs, positional, given)
            self._survives[key] = any(config_keywords(config) == chosen for config in kept)
        return self._survives[key]


class _Refused:
    """Stands in Triton's cache for every other specialization. Any use of it is a launch that must go the usual way."""

    def __getattr__(self, name: str) -> NoReturn:
        if name == "result" or name.startswith("__"):
            raise AttributeError(name)
        raise OtherLaunchError


_REFUSED = _Refused()


def is_guarded(function: Any) -> bool:
    return hasattr(function, "shmemdoctor_override")


def guard(request: Request) -> _Refused | None:
    return None if request.function.shmemdoctor_override.admits(request) else _REFUSED


def _listed_config(tuner: Any, setting: dict[str, Any]) -> Any:
    for config in tuner.configs:
        chosen = config_keywords(config)
        if all(chosen.get(name) == value or str(chosen.get(name)) == value for name, value in setting.items()):
            return config
    # A subclass may have taken it from a table of its own.
    options = {name: value for name, value in setting.items() if name in tuning.OPTIONS}
    return triton.Config({name: value for name, value in setting.items() if name not in options}, **options)
