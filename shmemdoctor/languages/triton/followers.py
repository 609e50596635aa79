"""Finds the arguments and the grid that the host derives from a tile, so that they can be turned together with it."""

import ast
import functools
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from types import FrameType
from typing import Any

from shmemdoctor.languages.triton.launcher_shims import Call, OtherLaunchError, grid_of
from shmemdoctor.model import Recipe
from shmemdoctor.source import sites, syntax
from shmemdoctor.source.formulas import Formula, HostCall, entry_of, passed_by

GRID = "grid"
_PLAIN = (int, bool, float, type(None))


@dataclass(frozen=True)
class Followers:
    """Holds what follows some constexprs, the leads, at one line of the host."""

    line: tuple[object, int]
    formulas: Mapping[str, Formula]
    where_set: Mapping[str, tuple[str, int] | None]

    @classmethod
    def of(cls, call: Call, reached: Call, leads: Iterable[str]) -> "Followers | None":
        """Reads the launch that is on the stack: `call` as the host made it, and as it `reached` the JIT function.

        Returns None if a tensor follows a lead too, or anything else that cannot be computed anew.
        """
        frame, node = _launching_line()
        if frame is None or node is None:
            return None
        named, written = call.named, _expressions(node, call)
        values = {name: named[name] for name in leads if name in written}
        host, formulas = HostCall(frame, written, values), {}
        for name in (name for name in written if name not in values and host.depends(name)):
            is_plain = name == GRID or isinstance(named[name], _PLAIN)
            formula = host.formula(name, functools.partial(_is_given, reached, name)) if is_plain else None
            if formula is None:
                return None
            formulas[name] = formula
        return cls((frame.f_code, frame.f_lasti), formulas, {name: host.where_set(name) for name in values})

    @property
    def arguments(self) -> list[str]:
        return [name for name in self.formulas if name != GRID]

    def explains(self, reached: Call, leads: Mapping[str, int]) -> bool:
        """Tells whether the launch on the stack is this line's, and has the values that the formulas give."""
        try:
            return all(_is_given(reached, *pair) for pair in self.values(leads).items())
        except Exception:  # another line, or another branch before it
            return False

    def values(self, leads: Mapping[str, int]) -> dict[str, Any]:
        frame = next((one for one in sites.user_frames() if (one.f_code, one.f_lasti) == self.line), None)
        if frame is None:
            raise OtherLaunchError
        return {name: formula.value(frame, leads) for name, formula in self.formulas.items()}


class Steering:
    """Gives the followers of a stored edit's leads at each launch. A line that has other followers is not served."""

    def __init__(self, recipe: Recipe) -> None:
        self._followers = recipe.followers
        self._old = {name: int(recipe.was[name] or 0) for name in recipe.leads}
        self._new = {name: int(recipe.change[name] or 0) for name in recipe.leads}
        self._last: Followers | None = None

    def changes(self, call: Call, reached: Call) -> dict[str, Any]:
        if self._last is None or not self._last.explains(reached, self._old):
            self._last = Followers.of(call, reached, self._old)
        if self._last is None or tuple(sorted(self._last.formulas)) != self._followers:
            raise OtherLaunchError
        return self._last.values(self._new)


def _launching_line() -> tuple[FrameType | None, ast.Call | None]:
    """A library's own autotuner may stand between `kernel[grid](...)` and Triton."""
    for frame in sites.user_frames():
        calls = [node for node in syntax.running_nodes(frame, "") if isinstance(node, ast.Call)]
        launches = [call for call in calls if isinstance(call.func, ast.Subscript)]
        if launches:
            return frame, launches[0] if len(launches) == 1 else None
    return None, None


def _expressions(node: ast.Call, call: Call) -> dict[str, ast.expr]:
    assert isinstance(node.func, ast.Subscript)
    written = {**passed_by(node, call.layer.arg_names), GRID: node.func.slice}
    spread = [keyword.value for keyword in node.keywords if keyword.arg is None]
    if len(spread) == 1:
        written |= {name: entry_of(spread[0], name) for name in call.keywords.keys() - written.keys() - {"warmup"}}
    return {name: expression for name, expression in written.items() if name in call.named}


def _is_given(reached: Call, name: str, value: Any) -> bool:
    if name != GRID:
        return bool(reached.named[name] == value)
    return grid_of(Call(reached.layer, reached.arguments, {**reached.keywords, GRID: value})) == grid_of(reached)
