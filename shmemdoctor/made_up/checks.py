"""Works out whether running code reads a value only to check it, so that no answer can change what is launched."""

import ast
import functools
import re
from dataclasses import dataclass

from shmemdoctor.made_up.branches import Consequences, is_failure
from shmemdoctor.source import sites
from shmemdoctor.source.catching import is_caught
from shmemdoctor.source.syntax import Definition, arguments_of, called_name, calls_in, statements_at
from shmemdoctor.source.variables import Objects, objects_in, variables_in

_ASSERTS = re.compile(r"_?assert.*")
_READS = {"item", "tolist", "numpy", "allclose", "equal", "is_nonzero"}
_CASTS = {"bool", "int", "float"}


@dataclass(frozen=True)
class Check:
    passes_with: bool | None
    """This is the truth value that lets it pass, where the source shows that."""


def check_here(*, sizing: bool = False) -> Check | None:
    """Returns the check that the running read belongs to: an assertion, or a helper that can do nothing but fail.

    With `sizing`, the value gives the shape of something, which the rest of the statement may pass on.
    """
    if is_caught():
        return None
    for distance, frame in enumerate(sites.user_frames()):
        statement = _statement_at(frame.f_code.co_filename, frame.f_lineno)
        if statement is None:
            return None
        objects = objects_in(frame, statement)
        claim = _claim_of(statement, objects)
        if claim and _only_checks(claim[0], objects, sizing=sizing):
            return Check(None if distance else _passing_value(*claim))
        function = objects.function
        if not isinstance(function, Definition) or not Consequences().of(function.body, objects, depth=1).can_only_fail:
            return None
        if not any(isinstance(node, ast.Return) and node.value for node in ast.walk(function)):
            return Check(None)
    return None


@functools.lru_cache(maxsize=4096)
def _statement_at(path: str, line: int) -> ast.stmt | None:
    """Returns the innermost statement at a line, unless there are several."""
    around = statements_at(path, line)
    if not around:
        return None
    parents = variables_in(path).parents
    parent = parents[around[-1]]
    if isinstance(parent, ast.If) and line <= (parent.test.end_lineno or 0):
        return parent  # `if a: b` on one line
    siblings = [statement for statement in around if parents[statement] is parent]
    return siblings[0] if len(siblings) == 1 else None  # and not `a; b`


def _claim_of(statement: ast.stmt, objects: Objects) -> tuple[ast.expr, bool] | None:
    """Returns the expression that the statement tests, and whether it should be true."""
    if isinstance(statement, ast.Assert):
        return statement.test, True
    if isinstance(statement, ast.If) and not statement.orelse and is_failure(statement.body[-1], objects):
        return statement.test, False
    call = statement.value if isinstance(statement, ast.Expr) else None
    if isinstance(call, ast.Call) and _ASSERTS.fullmatch(called_name(call)):  # `_only_checks` looks behind the name
        return call, called_name(call) != "assertFalse"
    return None


def _passing_value(test: ast.expr, wanted: bool) -> bool | None:
    if isinstance(test, ast.UnaryOp) and isinstance(test.op, ast.Not):
        return _passing_value(test.operand, not wanted)
    if isinstance(test, ast.BoolOp):
        values = {_passing_value(operand, wanted) for operand in test.values}
        return values.pop() if len(values) == 1 else None
    return wanted


def _only_checks(test: ast.expr, objects: Objects, *, sizing: bool) -> bool:
    """A check may call the code under test, if what it reads neither goes into that call nor decides on it."""
    nodes = list(ast.walk(test))
    if any(isinstance(node, ast.NamedExpr) for node in nodes):
        return False
    launching = [call for call in calls_in(test) if not Consequences().of_call(call, objects).can_only_fail]
    if launching and (sizing or any(isinstance(node, (ast.IfExp, ast.BoolOp, ast.comprehension)) for node in nodes)):
        return False
    given = (node for call in launching for argument in arguments_of(call) for node in ast.walk(argument))
    return not any(map(_may_read, given))


def _may_read(node: ast.AST) -> bool:
    if not isinstance(node, ast.Call):
        return isinstance(node, (ast.Compare, ast.Not))
    # `tensor.float()` gives a tensor, where `float(tensor)` reads its value.
    return called_name(node) in _READS or (isinstance(node.func, ast.Name) and node.func.id in _CASTS)
