"""Works out which way a test goes, and which code would run if it went the other way."""

import ast
import functools
import itertools
import math
import operator
import re
import sys
from collections.abc import Iterator, Mapping
from typing import Any

from shmemdoctor.source import sites, syntax
from shmemdoctor.source.syntax import called_name
from shmemdoctor.source.variables import Objects, objects_in

IF_FINITE = {"isnan": False, "isinf": False, "isposinf": False, "isneginf": False, "isfinite": True}
_KEEPS_TRUTH = ("any", "all", "bool", "item", "cpu")
_COMPARISONS = {ast.Eq: "eq", ast.NotEq: "ne", ast.Lt: "lt", ast.LtE: "le", ast.Gt: "gt", ast.GtE: "ge"}
_JUMPS = (ast.Return, ast.Break, ast.Continue, ast.Raise)
_OTHER_ERRORS = re.compile(r"(\w+\.)*(KeyboardInterrupt|OutOfMemoryError|OutOfResources|ImportError|OSError)")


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
        if node is None or node in self._known or depth > 8:
            return self._known.get(node)  # type: ignore[arg-type]
        if isinstance(node, ast.UnaryOp) and isinstance(node.op, (ast.Not, ast.Invert)):
            return None if (inner := self.of(node.operand, depth)) is None else not inner
        if isinstance(node, ast.BoolOp):
            read = [one for one in node.values if not self._known.keys().isdisjoint(ast.walk(one))]
            truths = {bool(value) for one in read or node.values if (value := self.of(one, depth)) is not None}
            return truths.pop() if len(truths) == 1 else None
        if isinstance(node, ast.Compare) and len(node.ops) == 1 and (how := _COMPARISONS.get(type(node.ops[0]))):
            sides = [self.of(one, depth) for one in (node.left, *node.comparators)]
            return getattr(operator, how)(*sides) if all(isinstance(one, (int, float)) for one in sides) else None
        if isinstance(node, ast.Call) and (name := called_name(node)) in (*IF_FINITE, *_KEEPS_TRUTH):
            if name in IF_FINITE:
                return IF_FINITE[name] if self._is_assumed else None
            return self.of(node.args[0] if node.args else getattr(node.func, "value", None), depth)
        if isinstance(node, (ast.GeneratorExp, ast.ListComp)):
            return self.of(node.elt, depth)
        if isinstance(node, ast.Name):
            values = self._objects.variables.named(node.id, node).values
            given = values[0] if len(values) == 1 and not isinstance(values[0], ast.Constant) else None
            if (value := self.of(given, depth + 1)) is not None:
                return value
        is_current = isinstance(node, ast.Constant) or (self._is_assumed and syntax.dotted(node))
        return value if is_current and type(value := self._objects.of(node)) in (bool, int, float) else None


def ways_of(statement: ast.If, truth: bool | None, objects: Objects) -> tuple[list[ast.stmt], list[ast.stmt]]:
    """Returns the code that runs, and what would run instead. In doubt, a branch that leaves is not taken."""
    if truth is None and not (ends_in_jump(statement.body) or ends_in_jump(statement.orelse)):
        return [], [*statement.body, *statement.orelse]
    truth = not ends_in_jump(statement.body) if truth is None else truth
    taken, other = (statement.body, statement.orelse) if truth else (statement.orelse, statement.body)
    if not ends_in_jump(taken) or ends_in_jump(other):
        return taken, other
    loop = None if isinstance(taken[-1], ast.Continue) else objects.variables.loop_around(statement)
    return taken, [*other, *after(statement, objects), *(loop.body if loop else ())]  # which would go round again


def ends_in_jump(block: list[ast.stmt]) -> bool:
    return bool(block) and isinstance(block[-1], _JUMPS)


def after(statement: ast.AST, objects: Objects) -> list[ast.stmt]:
    """Returns the statements that follow, up to the end of the loop's body or of the function."""
    parent = objects.variables.parents[statement]
    block = next(part for _, part in ast.iter_fields(parent) if isinstance(part, list) and statement in part)
    is_passed_through = isinstance(parent, (ast.If, ast.With, ast.Try))
    return [*block[block.index(statement) + 1 :], *(after(parent, objects) if is_passed_through else ())]


@functools.lru_cache(maxsize=4096)
def handlers_at(path: str, line: int) -> list[tuple[ast.Try, ast.ExceptHandler]]:
    """Returns the handlers around a line that may let the program go on."""
    blocks = (one for one in syntax.statements_at(path, line) if isinstance(one, ast.Try))
    guarding = (one for one in blocks if one.body[0].lineno <= line <= (one.body[-1].end_lineno or 0))
    return [(block, handler) for block in guarding for handler in block.handlers if not _always_raises(handler.body)]


def _always_raises(block: list[ast.stmt]) -> bool:
    if not block or any(isinstance(node, _JUMPS[:-1]) for statement in block for node in ast.walk(statement)):
        return False
    last = block[-1]
    is_fork = isinstance(last, ast.If) and _always_raises(last.body) and _always_raises(last.orelse)
    return is_fork or isinstance(last, ast.Raise)


def run_after_error(block: ast.Try, handler: ast.ExceptHandler, objects: Objects) -> list[ast.stmt]:
    """Returns the code that only runs if the handler does."""
    is_skipped = ends_in_jump(block.body) and not ends_in_jump(handler.body)
    return [*handler.body, *(after(block, objects) if is_skipped else ())]


def catchers(node: ast.AST, objects: Objects) -> Iterator[tuple[list[ast.stmt], Objects]]:
    """Yields the code that could run after an error here, in this function and in those that are running."""
    places = [(node, objects)]
    for frame in (frame for frame in sites.frames() if not sites.is_machinery(frame.f_code.co_filename)):
        if statement := syntax.statement_at(frame.f_code.co_filename, frame.f_lineno):
            places.append((statement, objects_in(frame, statement)))
    for place, its_objects in places:
        for inner, block in itertools.pairwise([place, *its_objects.variables.around(place)]):
            if isinstance(block, ast.With) and re.search(r"suppress|raises", " ".join(map(ast.unparse, block.items))):
                yield after(block, its_objects), its_objects
            if not isinstance(block, ast.Try) or inner not in block.body:
                continue
            for handler in block.handlers:
                is_other = handler.type and _OTHER_ERRORS.fullmatch(ast.unparse(handler.type))
                if not is_other and not (len(handler.body) == 1 and isinstance(handler.body[0], ast.Raise)):
                    yield run_after_error(block, handler, its_objects), its_objects
