"""Finds out whether the running code answers an overflow with a way of its own, so that it needs no heal.

    for stages in (7, 5):
        try:
            return kernel[grid](x, num_stages=stages)
        except OutOfResources as error:
            last = error
    raise last

With `stages` at 7 the error is left to this code. At 5 it would end the program although it is caught, so it is healed.
A loop that is not known to be at its last item is taken to have another.
"""

import ast
import itertools
import re
from collections import ChainMap
from collections.abc import Mapping, Sequence
from types import FrameType
from typing import Any

from shmemdoctor.source import sites
from shmemdoctor.source.handlers import caught_by
from shmemdoctor.source.syntax import UNRESOLVED, called_name, dotted, parse_file, resolve, statement_at
from shmemdoctor.source.variables import Variables, variables_in

_LOGS = re.compile(r"(print|[\w.]*\.(debug|info|warn\w*|error|exception|critical|print_exc))\(")
_KEEPS_A_NOTE = re.compile(r"(str|repr|[\w.]*\.(append|format_exc))\(")
_GIVES_UP = re.compile(r"raise\b|(sys\.|os\._)?exit\(")
_OVERFLOW = re.compile(r"out ?of ?resource|shared memory", re.IGNORECASE)
_ANY_ERROR = re.compile(r"\b(Base)?Exception\b|TritonError")
_RUNTIME_ERRORS = ("InductorError", "InternalError")  # a handler for RuntimeError catches these too
_NOT_A_LAUNCH = {"len", "str", "repr", "range", "int"}
_NEAR = 2  # the launch's own function, and its caller
_PLAIN = (int, str, bool, type(None))


def tries_another_way(error_name: str) -> bool:
    """Tells whether the code around a launch answers this error with other work, rather than giving up."""
    own = (frame for frame in sites.frames() if sites.is_authored(frame.f_code.co_filename))
    for depth, frame in enumerate(own):
        if not (statement := statement_at(frame.f_code.co_filename, frame.f_lineno)):
            continue
        variables = variables_in(parse_file(frame.f_code.co_filename))
        for inner, block in itertools.pairwise([statement, *variables.around(statement)]):
            if isinstance(block, (ast.FunctionDef, ast.AsyncFunctionDef)):
                break
            if isinstance(block, ast.With) and error_name in caught_by(block):
                return True
            is_guarded = isinstance(block, ast.Try) and inner in block.body
            if is_guarded and _falls_back(block, variables, error_name, is_near=depth < _NEAR):
                if (giving_up := _raise_after_last_try(block, variables, frame)) is None:
                    return True
                if isinstance(giving_up.exc, ast.Call):  # this is then the error that a caller would have to catch
                    error_name = called_name(giving_up.exc)
    return False


def _falls_back(block: Any, variables: Variables, error_name: str, *, is_near: bool) -> bool:
    """A handler for any error, as a server has around each request, counts only if it looks like a second try."""
    in_loop, tried = variables.loop_around(block) is not None, _callees(block.body) - _NOT_A_LAUNCH
    ends_search = isinstance([*block.body, *block.orelse][-1], (ast.Break, ast.Return))
    following = _following(block, variables) if ends_search else []
    for handler in block.handlers:
        kinds, text = ast.unparse(handler.type) if handler.type else "BaseException", ast.unparse(handler)
        if _GIVES_UP.match(ast.unparse(handler.body[-1])) and not re.search(r"\b(continue|return)\b", text):
            continue
        later = _callees([*handler.body, *following])
        is_retry = (in_loop and ends_search) or not later.isdisjoint(tried) or any(name.endswith("]") for name in later)
        only_logs = all(_LOGS.match(ast.unparse(one)) for one in handler.body)
        is_any = _ANY_ERROR.search(kinds) or (error_name in _RUNTIME_ERRORS and "RuntimeError" in kinds)
        is_named = error_name in kinds or (is_any and _OVERFLOW.search(text))
        if is_named and (in_loop or is_retry or not only_logs or any(map(_works, following))):
            return True
        is_stand_in = any(_stands_in(other, block.body, handler.name) for other in (*handler.body, *following))
        goes_on = is_retry or any(map(_sets_a_flag, handler.body)) or any(map(_works, handler.body))
        if is_any and (is_stand_in or (is_near and goes_on)):
            return True
    return False


def _following(statement: ast.stmt, variables: Variables) -> list[ast.stmt]:
    parts = (part for _, part in ast.iter_fields(variables.parents[statement]) if isinstance(part, list))
    siblings: list[ast.stmt] = next(part for part in parts if statement in part)
    return siblings[siblings.index(statement) + 1 :]


def _callees(statements: list[ast.stmt]) -> set[str]:
    names = {ast.unparse(node.func) for one in statements for node in ast.walk(one) if isinstance(node, ast.Call)}
    return {name for name in names if not _LOGS.match(f"{name}(")}


def _works(statement: ast.stmt) -> bool:
    """Tells whether it computes something, and does not only report the error."""
    if _GIVES_UP.match(ast.unparse(statement)) or _LOGS.match(ast.unparse(statement)):
        return False
    calls = (ast.unparse(node) for node in ast.walk(statement) if isinstance(node, ast.Call))
    multiplies = any(isinstance(node, ast.MatMult) for node in ast.walk(statement))
    return multiplies or not all(_LOGS.match(call) or _KEEPS_A_NOTE.match(call) for call in calls)


def _sets_a_flag(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.Assign) and isinstance(getattr(statement.value, "value", None), bool)


def _stands_in(other: ast.stmt, tried: list[ast.stmt], error: str | None) -> bool:
    """Tells whether `other` gives the result that the `try` was to give, from its inputs and not from the error."""

    def destination(statement: ast.stmt) -> str | None:
        if isinstance(statement, ast.Assign):
            return ast.unparse(statement.targets[0])
        return "return" if isinstance(statement, ast.Return) else None

    def names_in(nodes: Sequence[ast.AST]) -> set[str]:
        return {node.id for one in nodes for node in ast.walk(one) if isinstance(node, ast.Name)}

    calls = [node for one in tried for node in ast.walk(one) if isinstance(node, ast.Call)]
    inputs, used = names_in([part for call in calls for part in (*call.args, *call.keywords)]), names_in([other])
    is_same_result = destination(other) is not None and destination(other) in map(destination, tried)
    return is_same_result and _works(other) and error not in used and not inputs.isdisjoint(used)


def _raise_after_last_try(block: Any, variables: Variables, frame: FrameType) -> ast.Raise | None:
    """Returns the statement that gives up, if an error in this `try` is sure to lead there."""
    loop = variables.parents[block]
    handling = [statement for handler in block.handlers for statement in handler.body]
    if not (isinstance(loop, ast.For) and block is loop.body[-1] and _is_at_last_item(loop, frame)):
        return None
    if not all(map(_only_notes, handling)):
        return None
    following = [*loop.orelse, *_following(loop, variables)]
    first = next((statement for statement in following if not _only_notes(statement)), None)
    return first if isinstance(first, ast.Raise) else None


def _only_notes(statement: ast.stmt) -> bool:
    return isinstance(statement, (ast.Assign, ast.Expr, ast.Pass, ast.Continue)) and not _works(statement)


def _is_at_last_item(loop: ast.For, frame: FrameType) -> bool:
    scope = ChainMap(frame.f_locals, frame.f_globals)
    items, current = _value_of(loop.iter, scope), _value_of(loop.target, scope)
    if not isinstance(items, (list, tuple, range)) or _is_changed_in(loop):
        return False
    places = [place for place, item in enumerate(items) if _is_same(item, current)]
    return places == [len(items) - 1]


def _is_changed_in(loop: ast.For) -> bool:
    """Tells whether the loop's body sets its variable, or touches what it runs over."""
    own = {node.id for node in ast.walk(loop.target) if isinstance(node, ast.Name)}
    inside = [node for statement in loop.body for node in ast.walk(statement)]
    is_set = any(isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store) and node.id in own for node in inside)
    return is_set or (dotted(loop.iter) is not None and any(dotted(node) == dotted(loop.iter) for node in inside))


def _value_of(node: ast.expr, scope: Mapping[str, Any]) -> Any:
    """Works out a name, a constant, a display of those or a `range`, and calls nothing of the user's."""
    if names := dotted(node):
        return resolve(names, scope)
    if isinstance(node, (ast.Tuple, ast.List)):
        return tuple(_value_of(part, scope) for part in node.elts)
    if isinstance(node, ast.Call) and dotted(node.func) == ("range",) and "range" not in scope:
        bounds = [_value_of(part, scope) for part in node.args]
        return range(*bounds) if all(type(bound) is int for bound in bounds) else UNRESOLVED
    try:
        return ast.literal_eval(node)
    except ValueError:
        return UNRESOLVED


def _is_same(item: Any, current: Any) -> bool:
    if isinstance(item, (tuple, list)) and isinstance(current, (tuple, list)):
        return _are_same(item, current)
    if type(item) is dict and type(current) is dict:
        return _are_same(list(item.items()), list(current.items()))
    is_plain = type(item) in _PLAIN and type(current) in _PLAIN
    return item is not UNRESOLVED and (item is current or (is_plain and item == current))


def _are_same(items: Sequence[Any], others: Sequence[Any]) -> bool:
    return len(items) == len(others) and all(map(_is_same, items, others))
