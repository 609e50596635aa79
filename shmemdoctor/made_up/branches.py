"""Works out what code would do if a branch led to it, and so whether a read only checks a value."""

import ast
import functools
import inspect
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from shmemdoctor.made_up.callees import DEEPEST_CALL, PLAIN, callees_of, effect_of
from shmemdoctor.made_up.file_names import names_changed_by
from shmemdoctor.made_up.libraries import (
    CHANGES_A_CONTAINER,
    CHANGES_ONLY_VALUES,
    KEEPS_LAYOUT,
    Does,
    identity_of,
    keeps_records,
    known_of,
    look_up,
)
from shmemdoctor.source import sites
from shmemdoctor.source.catching import is_caught
from shmemdoctor.source.syntax import (
    UNRESOLVED,
    Definition,
    arguments_of,
    called_name,
    calls_in,
    code_of,
    dotted,
    has_source,
    statements_at,
)
from shmemdoctor.source.variables import Objects, inside_call, is_pythons_class, objects_in, variables_in
from shmemdoctor.tensors import marks

_VALUES = (torch.Tensor, np.ndarray, np.generic, str, int, float)
_HOLD_STATE = (torch.nn.Module, torch.optim.Optimizer)
_HARMLESS = ("rearranges", "converts", "computes", "files")
_MAY_RAISE = Does.ASSERT | Does.FAIL | Does.EXIT
_ASSERTS = re.compile(r"_?assert.*")
_READS = {"item", "tolist", "numpy", "allclose", "equal", "is_nonzero"}
_CASTS = {"bool", "int", "float"}


class Consequences:
    """Gathers what some statements do. What is not known to be harmless may launch.

    A `depth` above 0 means that they are a function's whole body, so its own variables and jumps affect nothing else.
    """

    def __init__(self, *, is_assumed: bool = False) -> None:
        """With `is_assumed`, the statements are assumed not to run, so any float in a tensor is right as it is."""
        self._is_assumed = is_assumed
        self.may_launch = self.raises = self.files = False
        self.file_names: set[str] = set()
        """These are patterns for the files that it writes, and for those that it only makes, moves or removes."""
        self.stops = False
        """Says whether what it raises may be other than a failed assertion."""
        self.changes_values = False
        """Says whether it changes a gradient, a learning rate or a made-up tensor. Those are not in `changed`."""
        self.leaves_traces = False
        """Says whether it calls something that launches nothing, but may change a file or a model."""
        self.jumps: list[ast.Return | ast.Break | ast.Continue] = []
        self.changed: list[tuple[ast.expr, Objects]] = []
        """These are given another value or are changed in place, each with the function that it is written in."""

    @property
    def can_only_fail(self) -> bool:
        """Says whether all that it can do is to compute, to log and to fail an assertion."""
        changes = self.files or self.changed or self.changes_values or self.leaves_traces
        return not (self.may_launch or self.stops or changes)

    def of(self, nodes: Iterable[ast.AST], objects: Objects, depth: int = 0) -> "Consequences":
        for node in nodes:
            if self.may_launch:
                break
            self._note(node, objects, depth)
            self.of(ast.iter_child_nodes(node), objects, depth)
        return self

    def of_call(self, call: ast.Call, objects: Objects, depth: int = 0) -> "Consequences":
        """Adds what the call itself does, without the calls in its arguments."""
        effect = effect_of(call, objects)
        self.files |= effect == "files" or objects.of(call.func) is open or called_name(call).startswith("save")
        self.file_names |= names_changed_by(call, objects)
        # The effect is that of what the name holds now, and a loop may give it others.
        harmless = identity_of(objects.of(call.func)) if effect in _HARMLESS else None
        for owner, callee in callees_of(call, objects):
            does = known_of(callee)
            is_read = has_source(callee) and not keeps_records(callee) and not does & _MAY_RAISE
            if not is_read:
                for given in filter(code_of, map(objects.of, arguments_of(call))):  # which the library may call
                    self._enter(given, depth)
            if self.may_launch or identity_of(callee) == harmless:
                continue
            if Does.CALL_LOG_CALLBACKS in does and not isinstance(owner, type):
                for callback in owner.callback_handler.callbacks:
                    if not keeps_records(callback.on_log):
                        self._enter(callback.on_log, depth)
            elif does & _MAY_RAISE:
                self.raises = True
                self.stops |= not does & (Does.ASSERT | Does.FAIL)
            elif is_read:
                self._enter(callee, depth, call, objects)
            else:
                self.may_launch = not self._is_harmless(call, owner, callee, objects, depth)
        return self

    def of_operator(self, function: Any) -> "Consequences":
        self._enter(function, 0, is_given_values=True)
        return self

    def _enter(
        self,
        function: Any,
        depth: int,
        call: ast.Call | None = None,
        outer: Objects | None = None,
        *,
        is_given_values: bool = False,
    ) -> None:
        inner = inside_call(function, call, outer) if depth < DEEPEST_CALL else None
        if inner is None:
            self.may_launch = True
            return
        inner.is_given_values = is_given_values
        self.of(inner.body, inner, depth + 1)

    def _note(self, node: ast.AST, objects: Objects, depth: int) -> None:
        if isinstance(node, ast.Call):
            self.of_call(node, objects, depth)
        elif isinstance(node, (ast.Name, ast.Attribute, ast.Subscript)) and not isinstance(node.ctx, ast.Load):
            if not _is_comprehensions(node, objects):
                self._change(node, objects, depth, in_place=_augments_an_argument(node, objects))
        elif isinstance(node, (ast.Raise, ast.Assert)):
            self.raises = True
            self.stops |= isinstance(node, ast.Raise) and not is_failure(node, objects)
        elif isinstance(node, (ast.Return, ast.Break, ast.Continue)):
            self.jumps += [] if depth else [node]
        elif isinstance(node, ast.alias):
            self.may_launch = not depth
        elif isinstance(node, (ast.Yield, ast.YieldFrom, ast.Await, ast.FunctionDef, ast.ClassDef)):
            self.may_launch = True

    def _change(self, target: ast.expr, objects: Objects, depth: int, *, in_place: bool) -> None:
        if isinstance(target, ast.Name) and depth:
            variable = objects.variables.named(target.id, target)
            is_own = not in_place or objects.holds_own_object(variable, throughout=False)
            if variable.home is objects.function and is_own:
                return
        if isinstance(target, ast.Subscript) and depth and isinstance(target.value, ast.Name):
            self._change(target.value, objects, depth, in_place=True)
        elif self._sets_only_values(target, objects):
            self.changes_values = True
        else:
            self.changed.append((target, objects))

    def _sets_only_values(self, target: ast.expr, objects: Objects) -> bool:
        """Tells whether the assignment only changes a tensor that is made up anyway, or sets a learning rate."""
        statement = objects.variables.parents[target]
        if not isinstance(statement, (ast.Assign, ast.AugAssign)):
            return False
        if isinstance(target, ast.Subscript):
            return getattr(target.slice, "value", None) == "lr" or self._may_change(objects.of(target.value))
        if not (self._may_change(objects.of(target)) or _is_gradient(target, objects)):
            return False
        return isinstance(statement, ast.AugAssign) or _has_layout_of(statement.value, target, objects)

    def _may_change(self, value: Any) -> bool:
        return _is_marked(value) or (self._is_assumed and isinstance(value, torch.Tensor) and value.is_floating_point())

    def _is_harmless(self, call: ast.Call, owner: Any, callee: Any, objects: Objects, depth: int) -> bool:
        """Judges a function whose source is not read: one of Python's, torch's or a logger's, or compiled code."""
        if isinstance(callee, type) and issubclass(callee, BaseException):
            return True
        if keeps_records(callee):
            self.leaves_traces |= Does.LEAVE_NO_TRACE not in known_of(callee)
            return True
        if callee is UNRESOLVED or not (callee is PLAIN or inspect.isroutine(callee) or inspect.isclass(callee)):
            return False
        name, (module, defined_name) = called_name(call), identity_of(callee)
        receiver = call.func.value if isinstance(call.func, ast.Attribute) and not inspect.ismodule(owner) else None
        if receiver and not code_of(callee) and _changes_a_container(call, owner, objects):
            self._change(receiver, objects, depth, in_place=True)
            return True
        if CHANGES_ONLY_VALUES.fullmatch(name) and (receiver or module.startswith("torch")):
            self.changes_values = True
            return not isinstance(owner, torch.Tensor) or self._may_change(owner)
        if owner is PLAIN or isinstance(owner, _VALUES):
            return name != "backward" and not name.endswith("_")
        if callee is map or callee is filter:
            return bool(call.args) and _is_followed(call.args[0], objects)
        if inspect.isclass(callee) and module == "builtins":
            return True
        if receiver and inspect.isbuiltin(callee) and module == "builtins":
            module = type(owner).__module__  # a compiled method has none of its own
        # A stand-in may be defined under another name than that of the function that it replaces.
        does = look_up(module, defined_name) | (look_up(module, name) & Does.STEER)
        self.leaves_traces |= Does.LEAVE_NO_TRACE not in does or isinstance(owner, _HOLD_STATE)
        return Does.NO_HARM in does and Does.STEER not in does


def is_failure(statement: ast.stmt, objects: Objects) -> bool:
    """Tells whether the statement fails the test, as a false assertion does."""
    if isinstance(statement, ast.Raise):
        return statement.exc is not None and ast.unparse(statement.exc).startswith("AssertionError")
    call = statement.value if isinstance(statement, ast.Expr) else None
    return isinstance(call, ast.Call) and Does.FAIL in known_of(objects.of(call.func))


def only_scales(node: ast.AST, objects: Objects) -> bool:
    """Tells whether this call, or the statement with this target, changes nothing but gradients or made-up values."""
    if isinstance(node, ast.Call):
        if not CHANGES_ONLY_VALUES.fullmatch(called_name(node)) or has_source(objects.of(node.func)):
            return False
        node = getattr(node.func, "value", node)
    elif not isinstance(objects.variables.parents[node], ast.AugAssign):
        return False
    return dotted(node) is not None and (_is_gradient(node, objects) or _is_marked(objects.of(node)))


def _is_gradient(node: ast.AST, objects: Objects) -> bool:
    """Tells whether it is a tensor's `grad` or a part of that, and not known to be another attribute of that name."""
    if not (isinstance(node, ast.Attribute) and dotted(node)):
        return False
    if node.attr != "grad":
        return _is_gradient(node.value, objects)
    gradient = objects.of(node)
    return gradient is UNRESOLVED or gradient is None or isinstance(gradient, torch.Tensor)


def _is_marked(value: Any) -> bool:
    with torch._C.DisableTorchFunction():
        is_dense = isinstance(value, torch.Tensor) and value.layout == torch.strided
        return is_dense and bool(marks.origins_of([value.untyped_storage()]))


def _has_layout_of(value: ast.expr, tensor: ast.expr, objects: Objects) -> bool:
    """Tells whether `value` is computed from the tensor, and keeps its shape and type."""
    parts = list(ast.walk(value))
    if all(dotted(part) != dotted(tensor) for part in parts) or any(isinstance(part, ast.Subscript) for part in parts):
        return False
    calls = calls_in(value)
    return all(KEEPS_LAYOUT.fullmatch(called_name(call)) and not has_source(objects.of(call.func)) for call in calls)


def _is_comprehensions(target: ast.expr, objects: Objects) -> bool:
    parent = objects.variables.parents[target]
    if isinstance(parent, ast.Tuple):
        return _is_comprehensions(parent, objects)
    return isinstance(parent, ast.comprehension)


def _augments_an_argument(target: ast.expr, objects: Objects) -> bool:
    """`sizes += [2]` changes the caller's list."""
    if not (isinstance(target, ast.Name) and isinstance(objects.variables.parents[target], ast.AugAssign)):
        return False
    is_parameter = any(isinstance(one, ast.arg) for one in objects.variables.named(target.id, target).targets)
    return is_parameter and not objects.is_given_values and not isinstance(objects.of(target), (int, float, str))


def _changes_a_container(call: ast.Call, owner: Any, objects: Objects) -> bool:
    """A tensor has `add` and `sort` too. A container's give None, with which nothing can be computed."""
    if called_name(call) not in ("add", "sort"):
        return called_name(call) in CHANGES_A_CONTAINER
    is_operand = isinstance(objects.variables.parents[call], (ast.Attribute, ast.BinOp, ast.Subscript))
    return not is_operand and not isinstance(owner, torch.Tensor)


def _is_followed(function: ast.expr, objects: Objects) -> bool:
    """Tells whether what `map` or `filter` is given is judged by itself, unlike a model or a kernel."""
    given = objects.of(function)
    return isinstance(function, ast.Lambda) or given is None or inspect.isroutine(given) or is_pythons_class(given)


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
