"""Wraps the compiled kernel that a fixed launch returns, so that a host which launches it never uses a stale grid."""

import copy
from collections.abc import Callable, Sequence
from typing import Any

from shmemdoctor.model import Recipe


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
