"""Finds out whether the running code answers an overflow with a way of its own, so that it needs no heal.

    try:
        return fused(q, k, v)
    except Exception:
        return reference(q, k, v)

This code gets the error. A handler that only reports it, as a server has around each request, does not count.
"""

import ast
import itertools
import re
from collections import ChainMap
from collections.abc import Iterable, Iterator, Mapping, Sequence
from types import CodeType, FrameType
from typing import Any

from shmemdoctor.source import sites
from shmemdoctor.source.catching.retries import following, gives_up, is_logging, raise_after_last_try, value_of, works
from shmemdoctor.source.syntax import called_name, parse_file, statement_at
from shmemdoctor.source.variables import Variables, variables_in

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
