"""Judges a place where code goes one way or another by a made-up value: a test, or a handler of its error."""

import ast
import operator
import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Any

import torch

from shmemdoctor.made_up.branches import Consequences
from shmemdoctor.made_up.libraries import IF_FINITE
from shmemdoctor.source import sites
from shmemdoctor.source.catching import ANY_ERROR, RAISES, Handler, handlers_at, handlers_in
from shmemdoctor.source.syntax import UNRESOLVED, called_name, dotted, ends_in_jump, has_source
from shmemdoctor.source.variables import Objects, objects_in

_KEEPS_TRUTH = ("any", "all", "bool", "item", "cpu")
_DEEPEST_NAME = 8
_COMPARISONS = {ast.Eq: "eq", ast.NotEq: "ne", ast.Lt: "lt", ast.LtE: "le", ast.Gt: "gt", ast.GtE: "ge"}
Test = ast.If | ast.IfExp | ast.BoolOp | ast.Assert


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


class Fork:
    """Holds what would differ if a test went the other way. `node` is the operand that is made up.

    With `is_assumed`, it only goes the other way if a value is not finite, and then it may leave or skip.
    """

    def __init__(self, test: Test, node: ast.AST, outcome: Any, objects: Objects, *, is_assumed: bool) -> None:
        self._test, self._objects, self._is_assumed = test, objects, is_assumed
        self._truth = truth = None if outcome is None else bool(outcome)
        self._ways = taken, other = _ways_of_test(test, node, truth, objects)
        self._taken = Consequences().of([] if is_assumed else taken, objects)
        self._other = Consequences(is_assumed=is_assumed).of(other, objects)
        self._other.raises |= isinstance(test, ast.Assert)
        self.matters = self._matters()
        """Says whether a kernel may depend on it, other than through what is `changed`."""
        chosen = objects.of(taken[0]) if isinstance(test, ast.IfExp) and taken else None
        self.is_value = isinstance(test, ast.expr) and not (is_assumed and isinstance(chosen, torch.Tensor))
        """Says whether the test is an expression whose value must be followed further."""
        self.files = not is_assumed and any(way.files or way.file_names for way in (self._taken, self._other))
        self.skipped_names = set() if is_assumed else self._other.file_names
        self.would_save = not is_assumed and truth is not None and self._other.files and not self._taken.files
        self.would_raise = self._other.raises
        changed = [*self._taken.changed, *self._other.changed]
        self.changed = [one for one in changed if not self._is_of_no_account(*one, [*taken, *other])]
        results = (jump.value for jump in self._other.jumps if isinstance(jump, ast.Return))
        self.returns_flag = any(isinstance(getattr(value, "value", None), (int, str)) for value in results)

    def unusual_results(self) -> list[Any]:
        """Returns the constants that the function, or this expression, gives only if a value is not finite."""
        taken, other = self._ways
        if isinstance(self._test, ast.IfExp):
            return [_constant(one) for one in other]
        results = [_constant(jump.value) for jump in self._other.jumps if isinstance(jump, ast.Return)]
        falls_off = taken and isinstance(taken[-1], ast.Return) and not results
        return [None] if falls_off else results

    def unset_flags(self) -> Iterator[tuple[ast.Name, Any]]:
        """Yields the later uses of a name that stays None, True or False only if a value is not finite."""
        is_left = isinstance(self._test, ast.If) and self._other.jumps
        skipped = [*self._ways[0], *(self._objects.variables.after(self._test) if is_left else ())]
        for statement in (one for one in skipped if isinstance(one, ast.Assign)):
            target = statement.targets[0]
            kept = self._objects.of(target) if isinstance(target, ast.Name) else UNRESOLVED
            if (kept is None or type(kept) is bool) and kept is not _constant(statement.value):
                yield from ((load, kept) for load in self._loads(target, skipped) if load.lineno > statement.lineno)

    def compared_scales(self) -> Iterator[ast.AST]:
        """Yields the comparisons of a float that changes only if a value is not finite, as a loss scale does."""
        for target, objects in self._other.changed:
            if objects is self._objects and isinstance(target, ast.Name) and isinstance(objects.of(target), float):
                uses = (objects.variables.parents[load] for load in self._loads(target, self._ways[1]))
                yield from (use for use in uses if isinstance(use, ast.Compare))

    def _loads(self, name: Any, outside: Sequence[ast.AST]) -> Iterator[ast.Name]:
        variables = self._objects.variables
        loads = variables.named(name.id, name).loads
        return (load for load in loads if not any(block in outside for block in variables.around(load)))

    def _is_of_no_account(self, target: ast.expr, objects: Objects, branches: Sequence[ast.AST]) -> bool:
        """Tells whether it is a float that finite values leave as it is, or a name that only the branches read."""
        if self._is_assumed and isinstance(objects.of(target), float):
            return True
        if objects is not self._objects or not isinstance(target, ast.Name) or isinstance(target.ctx, ast.Load):
            return False
        variable = objects.variables.named(target.id, target)

        def is_apart(load: ast.Name) -> bool:
            around = list(objects.variables.around(load))
            loops = (loop for inner, loop in pairwise(around) if isinstance(loop, ast.For) and inner in loop.body)
            binders = (*loops, *(loop for block in around for loop in getattr(block, "generators", ())))
            own = (loop for loop in binders if loop not in objects.variables.around(self._test))
            is_rebound = any(getattr(loop.target, "id", None) == load.id for loop in own)
            return is_rebound or any(block in branches for block in around)

        return objects.is_in_sight(variable) and all(map(is_apart, variable.loads))

    def _matters(self) -> bool:
        taken, other = self._taken, self._other
        is_false_assertion = isinstance(self._test, ast.Assert) and self._truth is False
        is_raising = is_false_assertion or any(isinstance(one, ast.Raise) for one in self._ways[0])
        if is_raising or taken.may_launch or other.may_launch:
            return True
        handlers = list(self._handlers()) if other.raises else []
        if not self._is_assumed:
            may_raise = taken.raises or (other.raises and self._truth is None)
            return bool(taken.jumps or other.jumps or may_raise or handlers)
        for statements, objects in handlers:
            other.of(statements, objects, depth=int(objects is not self._objects))
        skips = any(isinstance(jump, ast.Continue) for jump in other.jumps) and isinstance(self._test, ast.If)
        rest = self._objects.variables.after(self._test) if skips else []
        # A loop that ends at its first good try would go on to other tries.
        return other.may_launch or any(isinstance(statement, (ast.Break, ast.Return)) for statement in rest)

    def _handlers(self) -> Iterator[tuple[list[ast.stmt], Objects]]:
        """Yields the code that could run after an error at the test, in its function and in those that are running."""
        variables = self._objects.variables
        for handler in filter(Handler.may_catch_any, handlers_at(variables.path, self._test.lineno)):
            yield handler.runs(variables), self._objects
        for frame in sites.user_frames():
            for handler in filter(Handler.may_catch_any, handlers_in(frame)):
                objects = objects_in(frame, handler.block)
                yield handler.runs(objects.variables), objects


def _ways_of_test(
    test: Test, node: ast.AST, truth: bool | None, objects: Objects
) -> tuple[Sequence[ast.AST], Sequence[ast.AST]]:
    """Returns the code that runs, and what would run instead."""
    if isinstance(test, ast.If):
        return _ways_of_if(test, truth, objects)
    if isinstance(test, ast.BoolOp):
        operands: list[ast.AST] = list(test.values)
        return [], operands[operands.index(node) + 1 :]
    if isinstance(test, ast.Assert):
        return [], []
    if truth is None:
        return [], [test.body, test.orelse]
    return ([test.body], [test.orelse]) if truth else ([test.orelse], [test.body])


def _ways_of_if(statement: ast.If, truth: bool | None, objects: Objects) -> tuple[list[ast.stmt], list[ast.stmt]]:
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


def _constant(node: ast.AST | None) -> Any:
    if isinstance(node, ast.Tuple):
        return tuple(map(_constant, node.elts))
    if isinstance(node, ast.Constant):
        return node.value
    return None if node is None else UNRESOLVED


def has_fallback(error: type[Exception], sign: re.Pattern[str] | None = None) -> bool:
    """Tells whether this error, raised here, could lead to another launch. An `except` with `sign` in it can."""
    names = {kind.__name__.lstrip("_") for kind in error.__mro__[: error.__mro__.index(Exception)]}
    for distance, frame in enumerate(sites.user_frames()):
        for handler in handlers_in(frame):
            if handler.ends_in(RAISES):
                continue
            if sign and handler.clause and sign.search(ast.unparse(handler.clause)):
                return True
            # A handler of everything is meant for this line only if it is close. Around a whole run, it cleans up.
            has_loop = any(isinstance(node, (ast.For, ast.While)) for node in ast.walk(handler.block))
            is_close = not distance and not has_loop
            if handler.classes(frame) & (names | ANY_ERROR if is_close else names):
                objects = objects_in(frame, handler.block)
                found = Consequences().of(handler.runs(objects.variables), objects)
                if found.may_launch or any(_is_a_setting(*one) for one in found.changed):
                    return True
    return False


def _is_a_setting(target: ast.expr, objects: Objects) -> bool:
    given = objects.of(getattr(objects.variables.parents[target], "value", None))
    return isinstance(given, (int, str, torch.dtype))
