"""Works out whether running code reads a value only to check it, so that no answer can change what is launched."""

import ast
import builtins
import functools
import inspect
import itertools
import logging
import re
from collections import ChainMap
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from shmemdoctor.made_up.callees import identity_of
from shmemdoctor.source import sites, syntax
from shmemdoctor.source.catching import is_caught
from shmemdoctor.source.syntax import (
    UNRESOLVED,
    called_name,
    code_of,
    dotted,
    is_cast,
    local_names,
    parents_in,
    resolve,
)

_ASSERTS = re.compile(r"_?assert.*")
_READS = {"item", "tolist", "numpy", "allclose", "equal", "is_nonzero", "bool", "int", "float"}
_HARMLESS_MODULES = {"torch", "numpy", "math", "builtins", "logging", "warnings", "pytest", "_pytest", "_warnings"}
_RUNS_CODE = {"autograd", "backward", "ops", "compile", "checkpoint", "func", "vmap", "map", "filter", "next"}
_CHANGES_THE_COURSE = {*_RUNS_CODE, "setattr", "skip", "xfail", "exit", "importorskip"}
_VALUES = (torch.Tensor, np.ndarray, np.generic, str, int, float, list, tuple, dict, logging.Logger)
_METHODS = {name for kind in (torch.Tensor, np.ndarray, str, logging.Logger) for name in dir(kind) if name[-1] != "_"}
_METHODS |= {"items", "keys", "get"}
_DEEPEST = 4
_Function = ast.FunctionDef | ast.AsyncFunctionDef


@dataclass(frozen=True)
class Check:
    passes_with: bool | None
    """This is the truth value that lets it pass, where the source shows that."""


def check_here(*, sizing: bool = False) -> Check | None:
    """With `sizing`, the value gives the shape of something, which the rest of the statement may pass on."""
    if is_caught():
        return None
    is_direct = True
    for frame in (frame for frame in sites.frames() if not sites.is_machinery(frame.f_code.co_filename)):
        statement, function = _place(frame.f_code.co_filename, frame.f_lineno)
        scope = ChainMap(dict(frame.f_locals), frame.f_globals, vars(builtins))
        if (
            statement
            and (claim := _claim_of(statement, scope))
            and _only_checks(claim[0], scope, function, sizing=sizing)
        ):
            return Check(_passing_value(*claim) if is_direct else None)
        if function is None or not _is_harmless(function, scope, 0):
            return None
        if not any(isinstance(node, ast.Return) and node.value for node in ast.walk(function)):
            return Check(None)
        is_direct = False
    return None


@functools.lru_cache(maxsize=4096)
def _place(path: str, line: int) -> tuple[ast.stmt | None, _Function | None]:
    """Returns the innermost statement at a line, and its function."""
    tree, around = syntax.parse_file(path), syntax.statements_at(path, line)
    if not around:
        return None, None
    statement = around[-1]
    if isinstance(parent := parents_in(tree)[statement], ast.If) and line <= (parent.test.end_lineno or 0):
        statement = parent  # `if a: b` on one line
    elif sum(node.lineno <= line <= (node.end_lineno or 0) for node in around if parents_in(tree)[node] is parent) > 1:
        return None, None  # `a; b`
    return statement, next((node for node in reversed(around) if isinstance(node, _Function)), None)


def _claim_of(statement: ast.stmt, scope: Mapping[str, Any]) -> tuple[ast.expr, bool] | None:
    """Returns the expression that the statement tests, and whether it should be true."""
    if isinstance(statement, ast.Assert):
        return statement.test, True
    if isinstance(statement, ast.If) and not statement.orelse and _fails(statement.body[-1], scope):
        return statement.test, False
    call = statement.value if isinstance(statement, ast.Expr) else None
    if isinstance(call, ast.Call) and _ASSERTS.fullmatch(called_name(call)):
        return call, called_name(call) != "assertFalse"
    return None


def _fails(statement: ast.stmt, scope: Mapping[str, Any]) -> bool:
    if isinstance(statement, ast.Raise):
        return statement.exc is not None and ast.unparse(statement.exc).startswith("AssertionError")
    call = statement.value if isinstance(statement, ast.Expr) else None
    if not (isinstance(call, ast.Call) and called_name(call) == "fail" and (names := dotted(call.func))):
        return False
    return identity_of(resolve(names, scope))[0].startswith(("_pytest.", "unittest."))


def _passing_value(test: ast.expr, wanted: bool) -> bool | None:
    if isinstance(test, ast.UnaryOp) and isinstance(test.op, ast.Not):
        return _passing_value(test.operand, not wanted)
    if isinstance(test, ast.BoolOp):
        values = {_passing_value(operand, wanted) for operand in test.values}
        return values.pop() if len(values) == 1 else None
    return wanted


def _only_checks(test: ast.expr, scope: Mapping[str, Any], function: _Function | None, *, sizing: bool) -> bool:
    """A check may call the code under test, if what it reads neither goes into that call nor decides on it."""
    nodes = list(ast.walk(test))
    if any(isinstance(node, ast.NamedExpr) for node in nodes):
        return False
    launching = [call for call in _calls(test) if not _is_harmless_call(call, scope, function, 0)]
    if launching and (sizing or any(isinstance(node, (ast.IfExp, ast.BoolOp, ast.comprehension)) for node in nodes)):
        return False
    given = (inner for call in launching for part in (*call.args, *call.keywords) for inner in ast.walk(part))
    return not any(
        isinstance(node, ast.Compare)
        or (isinstance(node, ast.Call) and called_name(node) in _READS and not is_cast(node))
        for node in given
    )


def _is_harmless(function: _Function, scope: Mapping[str, Any], depth: int) -> bool:
    """Tells whether all that it can do is to return, to raise and to log."""
    body = [node for statement in function.body for node in ast.walk(statement)]
    has_effect = any(
        isinstance(node, (ast.Global, ast.Nonlocal, ast.Yield, ast.YieldFrom, ast.Await))
        or (isinstance(node, (ast.Attribute, ast.Subscript)) and not isinstance(node.ctx, ast.Load))
        or (isinstance(node, ast.AugAssign) and not _is_own(node.target, function))
        or (isinstance(node, ast.Raise) and not _fails(node, scope))
        for node in body
    )
    calls = (node for node in body if isinstance(node, ast.Call))
    return not has_effect and all(_is_harmless_call(call, scope, function, depth) for call in calls)


def _is_harmless_call(call: ast.Call, scope: Mapping[str, Any], function: _Function | None, depth: int) -> bool:
    names, name = dotted(call.func), called_name(call)
    if not name or name.endswith("_") or _CHANGES_THE_COURSE.intersection(names or [name]):
        return False
    if names is None:
        return name in _METHODS and _holds_only_values(call.func, scope)
    owner = resolve(names[:-1], scope) if len(names) > 1 else None
    callee = resolve(names, scope)
    if owner is UNRESOLVED or isinstance(owner, _VALUES):
        is_own_list = name in ("append", "extend") and function and _is_own(getattr(call.func, "value"), function)  # noqa: B009
        code = code_of(callee)
        is_overridden = code and not sites.is_machinery(code.co_filename)
        is_value = not is_overridden if owner is not UNRESOLVED else _will_hold_a_value(names[0], scope, function)
        return bool(is_own_list) or (name in _METHODS and is_value)
    module = identity_of(callee)[0].partition(".")[0]
    is_plain = inspect.isroutine(callee) or inspect.isclass(callee) or module in ("numpy", "_pytest")
    if callee is UNRESOLVED or not is_plain:
        return False
    if module in _HARMLESS_MODULES or (module in ("unittest", "triton", "shmemdoctor") and _ASSERTS.fullmatch(name)):
        return not isinstance(owner, torch.nn.Module)
    # Its parameters are taken for values, so they must be.
    is_given_values = all(_holds_only_values(part, scope) for part in (*call.args, *call.keywords))
    return is_given_values and depth < _DEEPEST and _is_harmless_function(callee, depth + 1)


def _will_hold_a_value(name: str, scope: Mapping[str, Any], function: _Function | None) -> bool:
    """The name is not bound yet. It must not be given an object from elsewhere, as by `for hook in HOOKS`."""
    given = []
    for node in ast.walk(function) if function else ():
        targets = getattr(node, "targets", [node.target] if hasattr(node, "target") else [])
        if any(name in local_names(target) for target in targets):
            given.append(getattr(node, "iter", None) or getattr(node, "value", None))
    return name not in ("self", "cls") and all(_holds_only_values(one, scope) for one in given if one)


def _holds_only_values(node: ast.AST, scope: Mapping[str, Any]) -> bool:
    """An object of the user's may have a method with the name of a tensor's."""
    if isinstance(node, ast.Call):  # it is judged as a call
        return all(_holds_only_values(part, scope) for part in (*node.args, *node.keywords))
    if names := dotted(node):
        found = [resolve(names[:length], scope) for length in range(1, len(names) + 1)]
        return any(isinstance(value, torch.Tensor) for value in found) or _is_value(found[-1])
    return all(_holds_only_values(child, scope) for child in ast.iter_child_nodes(node))


def _is_value(value: Any) -> bool:
    if isinstance(value, (list, tuple, dict)):
        return all(map(_is_value, itertools.islice(value.values() if isinstance(value, dict) else value, 64)))
    return value is None or value is UNRESOLVED or isinstance(value, (*_VALUES, torch.dtype, torch.device))


def _is_harmless_function(callee: Any, depth: int) -> bool:
    if not inspect.isfunction(callee):
        return False
    function = syntax.definition_at(callee.__code__.co_filename, callee.__code__.co_firstlineno)
    if function is None:
        return False
    return _is_harmless(
        function, ChainMap(dict.fromkeys(local_names(function), UNRESOLVED), dict(syntax.scope_of(callee))), depth
    )


def _is_own(target: ast.expr, function: _Function) -> bool:
    parameters = {node.arg for node in ast.walk(function.args) if isinstance(node, ast.arg)}
    return isinstance(target, ast.Name) and target.id in local_names(function) - parameters


def _calls(node: ast.AST) -> Iterator[ast.Call]:
    return (inner for inner in ast.walk(node) if isinstance(inner, ast.Call))
