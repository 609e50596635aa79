"""Tells whether a loop that tries one setting after another is at its last, and would then give up.

    for stages in (7, 5):
        try:
            return kernel[grid](x, num_stages=stages)
        except OutOfResources as error:
            last = error
    raise last

With `stages` at 5, the error ends the program although it is caught. Whatever is not known counts as another try.
"""

import ast
import functools
import re
from collections import ChainMap
from collections.abc import Mapping, Sequence
from types import FrameType
from typing import Any

from shmemdoctor.source.syntax import UNRESOLVED, dotted, parse_file, resolve
from shmemdoctor.source.variables import Variables, variables_in

_LOGS = re.compile(r"(print|[\w.]*\.(debug|info|warn\w*|error|exception|critical|print_exc|write))\(")
_KEEPS_A_NOTE = re.compile(r"(str|repr|type|[\w.]*\.(append|format_exc))\(")
_GIVES_UP = re.compile(r"(raise|assert)\b|(sys\.|os\._)?exit\(")
_PLAIN = (int, str, bool, type(None))


def raise_after_last_try(block: ast.stmt, frame: FrameType) -> ast.Raise | None:
    """Returns the statement that gives up, if an error in this block is sure to lead there."""
    if (found := _loop_that_gives_up(block, frame.f_code.co_filename)) is None:
        return None
    loop, giving_up = found
    scope = ChainMap(frame.f_locals, frame.f_globals)
    items, current = value_of(loop.iter, scope), value_of(loop.target, scope)
    if not isinstance(items, (list, tuple, range)):
        return None
    places = [place for place, item in enumerate(items) if _is_same(item, current)]
    return giving_up if places == [len(items) - 1] else None


def following(statement: ast.stmt, variables: Variables) -> list[ast.stmt]:
    parts = (part for _, part in ast.iter_fields(variables.parents[statement]) if isinstance(part, list))
    siblings: list[ast.stmt] = next(part for part in parts if statement in part)
    return siblings[siblings.index(statement) + 1 :]


def gives_up(statement: ast.stmt) -> bool:
    return _GIVES_UP.match(ast.unparse(statement)) is not None


def is_logging(node: ast.AST) -> bool:
    return _LOGS.match(ast.unparse(node)) is not None


def works(statement: ast.stmt, error: str | None = None) -> bool:
    """Tells whether a statement computes something. One that is given the `error` only reports it."""
    nodes = list(ast.walk(statement))
    is_simple = isinstance(statement, (ast.Assign, ast.Expr, ast.Return))
    reports = is_simple and any(isinstance(node, ast.Name) and node.id == error for node in nodes)
    if reports or gives_up(statement) or is_logging(statement):
        return False
    calls = (node for node in nodes if isinstance(node, ast.Call))
    multiplies = any(isinstance(node, ast.MatMult) for node in nodes)
    return multiplies or not all(is_logging(call) or _KEEPS_A_NOTE.match(ast.unparse(call)) for call in calls)


def value_of(node: ast.expr, scope: Mapping[str, Any]) -> Any:
    """Works out a name, a constant, a display of those or a `range`, and calls no function of the user's."""
    if names := dotted(node):
        return resolve(names, scope)
    if isinstance(node, (ast.Tuple, ast.List)):
        return tuple(value_of(part, scope) for part in node.elts)
    if isinstance(node, ast.Call) and dotted(node.func) == ("range",) and "range" not in scope:
        bounds = [value_of(part, scope) for part in node.args]
        return range(*bounds) if all(type(bound) is int for bound in bounds) else UNRESOLVED
    try:
        return ast.literal_eval(node)
    except ValueError:
        return UNRESOLVED


@functools.lru_cache(maxsize=512)
def _loop_that_gives_up(block: ast.stmt, path: str) -> tuple[ast.For, ast.Raise] | None:
    variables = variables_in(parse_file(path))
    loop = variables.parents.get(block)
    if not (isinstance(loop, ast.For) and loop.body[-1] is block) or _is_changed_in(loop):
        return None
    handling = [statement for handler in getattr(block, "handlers", ()) for statement in handler.body]
    after = [*handling, *loop.orelse, *following(loop, variables)]
    first = next((statement for statement in after if not _only_notes(statement)), None)
    return (loop, first) if isinstance(first, ast.Raise) and first not in handling else None


def _only_notes(statement: ast.stmt) -> bool:
    return isinstance(statement, (ast.Assign, ast.Expr, ast.Pass, ast.Continue)) and not works(statement)


def _is_changed_in(loop: ast.For) -> bool:
    """Tells whether the loop's body sets its variable, or touches what it runs over."""
    own = {node.id for node in ast.walk(loop.target) if isinstance(node, ast.Name)}
    inside = [node for statement in loop.body for node in ast.walk(statement)]
    is_set = any(isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store) and node.id in own for node in inside)
    return is_set or (dotted(loop.iter) is not None and any(dotted(node) == dotted(loop.iter) for node in inside))


def _is_same(item: Any, current: Any) -> bool:
    if isinstance(item, (tuple, list)) and isinstance(current, (tuple, list)):
        return _are_same(item, current)
    if type(item) is dict and type(current) is dict:
        return _are_same(list(item.items()), list(current.items()))
    is_plain = type(item) in _PLAIN and type(current) in _PLAIN
    return item is not UNRESOLVED and (item is current or (is_plain and item == current))


def _are_same(items: Sequence[Any], others: Sequence[Any]) -> bool:
    return len(items) == len(others) and all(map(_is_same, items, others))
