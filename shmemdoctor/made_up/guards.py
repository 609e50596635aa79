"""Works out which way a test goes, and which code would run if it went the other way."""

import ast
import math
import operator
import sys
from collections.abc import Mapping
from typing import Any

from shmemdoctor.source.syntax import called_name, dotted, ends_in_jump, has_source
from shmemdoctor.source.variables import Objects

IF_FINITE = {"isnan": False, "isinf": False, "isposinf": False, "isneginf": False, "isfinite": True}
_KEEPS_TRUTH = ("any", "all", "bool", "item", "cpu")
_DEEPEST_NAME = 8
_COMPARISONS = {ast.Eq: "eq", ast.NotEq: "ne", ast.Lt: "lt", ast.LtE: "le", ast.Gt: "gt", ast.GtE: "ge"}


def is_finite_check(call: ast.Call, objects: Objects) -> bool:
    name = called_name(call)
    homes = (math, *filter(None, map(sys.modules.get, ("numpy", "torch"))))
    return name in IF_FINITE and any(objects.of(call.func) is getattr(home, name, None) for home in homes)


class Outcomes:
    """Evaluates a test from the values that are `known`. With `is_assumed`, all else is as finite values leave it."""

    def __init__(self, known: Mapping[ast.AST, Any], objects: Objects, *, is_assumed: bool) -> None:
        self._known, self._objects, self._is_assumed = known, objects, is_assumed

    def of(self, node: ast.AST | None, depth: int = 0) -> Any:
        """Returns None where it is not known. Of several operands, those that are known set the direction."""
        if node is None or depth > _DEEPEST_NAME:
            return None
        if node in self._known:
            return self._known[node]
        if isinstance(node, ast.UnaryOp) and isinstance(node.op, (ast.Not, ast.Invert)):
            inner = self.of(node.operand, depth)
            return None if inner is None else not inner
        if isinstance(node, ast.BoolOp):
            read = [one for one in node.values if not self._known.keys().isdisjoint(ast.walk(one))]
            values = [self.of(one, depth) for one in read or node.values]
            truths = {bool(value) for value in values if value is not None}
            return truths.pop() if len(truths) == 1 else None
        if isinstance(node, ast.Compare) and len(node.ops) == 1 and type(node.ops[0]) in _COMPARISONS:
            compare = getattr(operator, _COMPARISONS[type(node.ops[0])])
            sides = [self.of(one, depth) for one in (node.left, *node.comparators)]
            return compare(*sides) if all(isinstance(one, (int, float)) for one in sides) else None
        if isinstance(node, ast.Call) and not has_source(self._objects.of(node.func)):
            if called_name(node) in _KEEPS_TRUTH:
                return self.of(node.args[0] if node.args else getattr(node.func, "value", None), depth)
            return IF_FINITE.get(called_name(node)) if self._is_assumed else None
        if isinstance(node, (ast.GeneratorExp, ast.ListComp)):
            return self.of(node.elt, depth)
        assigned = self.of(self._only_value_of(node), depth + 1)
        if assigned is not None:
            return assigned
        is_current = isinstance(node, ast.Constant) or (self._is_assumed and dotted(node))
        current = self._objects.of(node) if is_current else None
        return current if type(current) in (bool, int, float) else None

    def _only_value_of(self, node: ast.AST) -> ast.expr | None:
        values = self._objects.variables.named(node.id, node).values if isinstance(node, ast.Name) else []
        return values[0] if len(values) == 1 and not isinstance(values[0], ast.Constant) else None


def ways_of(statement: ast.If, truth: bool | None, objects: Objects) -> tuple[list[ast.stmt], list[ast.stmt]]:
    """Returns the code that runs, and what would run instead. In doubt, a branch that leaves is not taken."""
    if truth is None and not (ends_in_jump(statement.body) or ends_in_jump(statement.orelse)):
        return [], [*statement.body, *statement.orelse]
    truth = not ends_in_jump(statement.body) if truth is None else truth
    taken, other = (statement.body, statement.orelse) if truth else (statement.orelse, statement.body)
    if not ends_in_jump(taken) or ends_in_jump(other):
        return taken, other
    loop = None if isinstance(taken[-1], ast.Continue) else objects.variables.loop_around(statement)
    next_turn = loop.body if loop else []
    return taken, [*other, *objects.variables.after(statement), *next_turn]
