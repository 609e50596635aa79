"""Finds out whether the running code answers an overflow with a way of its own, so that it needs no heal.

    try:
        return fused(q, k, v)
    except Exception:
        return reference(q, k, v)

This code gets the error. A handler that only reports it, as a server has around each request, does not count.

Finds out whether the running code would catch an overflow or a failed assertion.

Tells whether a loop that tries one setting after another is at its last, and would then give up.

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
import itertools
import linecache
import re
import sys
from collections import ChainMap
from collections.abc import Iterable, Iterator, Mapping, Sequence
from types import CodeType, FrameType
from typing import Any

from shmemdoctor.source import sites
from shmemdoctor.source.syntax import UNRESOLVED, called_name, dotted, parse_file, resolve, statement_at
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


_OVERFLOW = re.compile(r"out ?of ?resource|shared memory", re.IGNORECASE)
_USES_TORCH = re.compile(r"\b(torch|F)\.(?!cuda|distributed)")
_ANY_ERROR = {"Exception", "BaseException", "TritonError"}
# A handler for one of the first classes is meant for such an error, and one for the second happens to catch it.
_BASES = {
    "InductorError": ({"BackendCompilerFailed", "TorchDynamoException"}, {"RuntimeError"}),
    "InternalError": ({"TVMError"}, {"RuntimeError"}),
}
_NOT_A_LAUNCH = {"len", "str", "repr", "range", "int"}
_NEAR = 2  # the launch's own function, and its caller
_known: dict[tuple[CodeType, int, str, bool], list[ast.stmt]] = {}


def tries_another_way(error_name: str) -> bool:
    """Tells whether the code around a launch answers this error with other work, rather than giving up."""
    own = (frame for frame in sites.frames() if sites.is_authored(frame.f_code.co_filename))
    for depth, frame in enumerate(own):
        key = frame.f_code, frame.f_lineno, error_name, depth < _NEAR
        if key not in _known:  # a library may catch the error at every call
            _known[key] = list(_fallbacks_in(frame, error_name, is_near=depth < _NEAR))
        for block in _known[key]:
            if (giving_up := raise_after_last_try(block, frame)) is None:
                return True
            if isinstance(giving_up.exc, ast.Call):  # this is then the error that a caller would have to catch
                error_name = called_name(giving_up.exc)
    return False


def _fallbacks_in(frame: FrameType, error_name: str, *, is_near: bool) -> Iterator[ast.stmt]:
    """Yields the blocks around the running line that would go on by another way, from the innermost out."""
    if not (statement := statement_at(frame.f_code.co_filename, frame.f_lineno)):
        return
    variables, scope = variables_in(parse_file(frame.f_code.co_filename)), ChainMap(frame.f_locals, frame.f_globals)
    meant, incidental = _BASES.get(error_name, (set(), set()))
    meant, incidental = meant | {error_name}, incidental | _ANY_ERROR
    for inner, block in itertools.pairwise([statement, *variables.around(statement)]):
        if isinstance(block, (ast.FunctionDef, ast.AsyncFunctionDef)):
            return
        if isinstance(block, ast.With):  # as with `contextlib.suppress` or `pytest.raises`
            calls = [item.context_expr for item in block.items if isinstance(item.context_expr, ast.Call)]
            caught = _classes_in([argument for call in calls for argument in call.args], scope)
            if caught & meant or (is_near and caught & incidental):
                yield block
        elif isinstance(block, ast.Try) and inner in block.body:
            for handler in block.handlers:
                caught = _classes_in([handler.type], scope) if handler.type else _ANY_ERROR
                if caught & (meant | incidental):  # the first that catches it decides
                    is_meant = bool(caught & meant or _OVERFLOW.search(ast.unparse(handler)))
                    yield from [block] if _goes_on(block, handler, variables, is_meant, is_near) else []
                    break


def _classes_in(nodes: Iterable[ast.expr], scope: Mapping[str, Any]) -> set[str]:
    """Returns the names of the classes, as they are written and as they are defined."""
    names = set()
    for node in nodes:
        value = value_of(node, scope)
        names.update(re.findall(r"\w+", ast.unparse(node)))
        names.update(kind.__name__ for kind in _flattened(value) if isinstance(kind, type))
    return names


def _flattened(value: Any) -> list[Any]:
    return [part for item in value for part in _flattened(item)] if isinstance(value, tuple) else [value]


def _goes_on(block: ast.Try, handler: ast.ExceptHandler, variables: Variables, is_meant: bool, is_near: bool) -> bool:
    """The further a handler for any error lies from the launch, the more it must look like a second try."""
    if gives_up(handler.body[-1]) and not re.search(r"\b(continue|return)\b", ast.unparse(handler)):
        return False
    in_loop = variables.loop_around(block) is not None
    ends_search = isinstance([*block.body, *block.orelse][-1], (ast.Break, ast.Return))
    instead = [*handler.body, *(following(block, variables) if ends_search else ())]
    tried, later = _callees(block.body) - _NOT_A_LAUNCH, _callees(instead)
    is_retry = (in_loop and ends_search) or not later.isdisjoint(tried) or any(name.endswith("]") for name in later)
    if is_meant:
        return in_loop or is_retry or not all(map(is_logging, handler.body)) or any(map(works, instead))
    if any(_stands_in(other, block.body, handler.name) for other in instead):
        return True
    is_silent = all(isinstance(one, (ast.Pass, ast.Continue)) for one in handler.body)
    does_more = any(works(one, handler.name) or _sets_a_flag(one, following(block, variables)) for one in handler.body)
    return is_near and (is_retry or is_silent or does_more)


def _callees(statements: Sequence[ast.stmt]) -> set[str]:
    calls = (node for one in statements for node in ast.walk(one) if isinstance(node, ast.Call))
    return {ast.unparse(call.func) for call in calls if not is_logging(call)}


def _sets_a_flag(statement: ast.stmt, later: Sequence[ast.stmt]) -> bool:
    """A flag that leads to an exit or an assertion only notes the failure."""
    if not (isinstance(statement, ast.Assign) and isinstance(getattr(statement.value, "value", None), bool)):
        return False
    readers = [one for one in later if not _names_in(statement.targets).isdisjoint(_names_in([one]))]
    return not any(gives_up(part) for one in readers for part in ast.walk(one) if isinstance(part, ast.stmt))


def _stands_in(other: ast.stmt, tried: Sequence[ast.stmt], error: str | None) -> bool:
    """Tells whether `other` computes, from the inputs of the `try`, what that was to give."""
    calls = [node for one in tried for node in ast.walk(one) if isinstance(node, ast.Call)]
    inputs = _names_in([part for call in calls for part in (*call.args, *call.keywords)])
    is_same_result = _destination(other) is not None and _destination(other) in map(_destination, tried)
    is_result = is_same_result or _USES_TORCH.search(ast.unparse(other)) is not None
    return is_result and works(other, error) and not inputs.isdisjoint(_names_in([other]))


def _destination(statement: ast.stmt) -> str | None:
    if isinstance(statement, ast.Assign):
        return ast.unparse(statement.targets[0])
    return "return" if isinstance(statement, ast.Return) else None


def _names_in(nodes: Sequence[ast.AST]) -> set[str]:
    return {node.id for one in nodes for node in ast.walk(one) if isinstance(node, ast.Name)}


_ASSERTION = re.compile(r"\b(AssertionError|Exception|BaseException)\b")
_ENDS_THE_TEST = re.compile(r"raise\b|\w+\.(fail|skip|xfail|skipTest)\(")


def is_expected(error_name: str) -> bool:
    """Tells whether the user's code, or their library's, is inside a handler that names this error."""
    frame: FrameType | None = sys._getframe()
    while frame:
        for lines in _guarded_lines(frame.f_code.co_filename, error_name):
            if frame.f_lineno in lines:
                return True
        frame = frame.f_back
    return False


def is_caught() -> bool:
    """Tells whether the project's code would go on by another way if an assertion failed here."""
    own = (frame for frame in sites.frames() if "-packages/" not in frame.f_code.co_filename)
    return any(f.f_lineno in lines for f in own for lines in _guarded_lines(f.f_code.co_filename, None))


@functools.cache
def _guarded_lines(path: str, error_name: str | None) -> list[range]:
    if sites.is_machinery(path) or (error_name and not any(error_name in line for line in linecache.getlines(path))):
        return []
    blocks = (node for node in ast.walk(parse_file(path)) if isinstance(node, (ast.Try, ast.With)))
    guards = (node for node in blocks if (error_name in _caught(node) if error_name else _forgives(node)))
    return [range(node.body[0].lineno, (node.body[-1].end_lineno or 0) + 1) for node in guards]


def _caught(node: ast.Try | ast.With) -> str:
    """A `with` can catch too, through `pytest.raises` or `contextlib.suppress`."""
    named = [one.context_expr for one in node.items] if isinstance(node, ast.With) else [h.type for h in node.handlers]
    return " ".join(map(ast.unparse, filter(None, named)))


def _forgives(node: ast.Try | ast.With) -> bool:
    if isinstance(node, ast.With):
        return bool(_ASSERTION.search(_caught(node)))
    catching = (one for one in node.handlers if one.type is None or _ASSERTION.search(ast.unparse(one.type)))
    return not all(_ENDS_THE_TEST.match(ast.unparse(handler.body[-1])) for handler in catching)
