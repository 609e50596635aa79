"""Follows a made-up value within one function, and into those that it calls.

Follows a made-up value from the frame that reads it out through the frames that it is returned to.
"""

import ast
import inspect
import re
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from types import FrameType
from typing import Any, Literal, get_args

import torch

from shmemdoctor.made_up.branches import only_scales
from shmemdoctor.made_up.callees import (
    BOOKKEEPERS,
    LOGGERS,
    effect_of,
    identity_of,
    is_plain_operand,
    is_pure_method,
    keeps_records,
)
from shmemdoctor.made_up.decisions import Fork, loads_of_attribute, roundings_of
from shmemdoctor.made_up.guards import Outcomes, is_finite_check
from shmemdoctor.made_up.receivers import callees_of
from shmemdoctor.source import sites
from shmemdoctor.source.syntax import UNRESOLVED, called_name, code_of, is_tested, running_nodes, tested_nodes
from shmemdoctor.source.variables import (
    Objects,
    Variable,
    arguments_by_parameter,
    gathering,
    inside_call,
    objects_in,
    outside_comprehension,
)

Use = Literal["shown", "filed", "kept", "kept_and_filed", "decides"]
"""A value is printed or logged, or written to a file, or is kept as a float that reports its later uses, or decides."""
Form = Literal["traced", "held", "assumed", "chosen", "plain"]
"""A value is a float that reports its uses, or is in a container whose length does not depend on it, or is right as
long as made-up values stand for finite ones, or comes from a branch so that even its type may differ, or is none."""

_DEEPEST_CALL, _MOST_STEPS = 4, 5000
_LOADS_WEIGHTS = re.compile(r"(torch|accelerate)\.\S+ \w+\.load_state_dict")


@dataclass
class Reading:
    """Describes one read, and gathers what following it shows."""

    how: str
    """This names the method that reads the value."""
    value: Any = None
    """This is what the code gets, if it is a plain number."""
    excuses_asserts: bool = False
    assumes_finite: bool = False
    """This is set if the value is let past a guard for NaN or infinity."""
    would_save: bool = False
    """This is set if only the opposite value would make the code save a file."""
    would_raise: bool = False
    steps: int = 0


class Flow:
    """Follows a value within one function. It ignores the order of statements, so it may see too many uses."""

    def __init__(
        self, objects: Objects, reading: Reading, known: dict[ast.AST, Any], outer: "Flow | None" = None
    ) -> None:
        self._objects, self._variables, self._reading, self._known = objects, objects.variables, reading, known
        self._depth: int = outer._depth + 1 if outer else 0
        self._followed: set[tuple[object, Form]] = set()
        self._changed: set[tuple[object, Form]] = outer._changed if outer else set()
        self.returned: set[tuple[Form, Any]] = set()
        self.unusual: set[Any] = set()
        """The function returns these constants only if a value is not finite."""

    def result_of(self, node: ast.AST, callee: str, form: Form, *, is_returned: bool) -> Use:
        """Follows what a running expression gets from `callee`, which it may call directly or through compiled code."""
        if isinstance(node, ast.AugAssign):
            return self._stored(node.target, _derived(form), is_changed=True)
        if not isinstance(node, ast.Call):
            return self.use(node, form if isinstance(node, (ast.Attribute, ast.Subscript)) else _derived(form))
        if called_name(node) == callee:
            return self.use(node, form)
        target = self._objects.of(node.func)
        is_compiled = (
            inspect.isbuiltin(target) or isinstance(target, type) or any(k.arg == "key" for k in node.keywords)
        )
        if is_returned and not is_compiled and effect_of(node, self._objects) == "unknown":
            return self.use(node, form)
        if target is UNRESOLVED and isinstance(node.func, ast.Attribute) and is_pure_method(node, node.func.attr):
            return self.use(node, _bare(form)) if node.func.attr in ("format", "join") else escape(form)
        return self._passed(node, None, _derived(form))

    def use(self, node: ast.AST, form: Form) -> Use:
        self._reading.steps += 1
        if self._reading.steps > _MOST_STEPS:
            return escape(form)
        parent = self._variables.parents[node]
        if isinstance(parent, (ast.Expr, ast.Raise)) or (isinstance(parent, ast.Assert) and node is parent.msg):
            return "shown"
        if isinstance(parent, ast.Compare) and all(isinstance(one, (ast.Is, ast.IsNot)) for one in parent.ops):
            return self.use(parent, form) if form in ("chosen", "assumed") else "shown"
        if isinstance(parent, ast.BinOp):
            is_divisor = isinstance(parent.op, (ast.Div, ast.FloorDiv)) and node is parent.right
            if is_divisor and any(getattr(block, "handlers", ()) for block in self._variables.around(parent)):
                return "decides"  # a made-up zero would lead into the handler
            is_for_effect = isinstance(self._variables.parents[parent], ast.Expr)
            if is_for_effect or not is_plain_operand(
                parent.left if node is parent.right else parent.right, self._objects
            ):
                return escape(form)
            is_format = isinstance(parent.op, ast.Mod) and node is parent.right  # which takes a float unasked
            return self.use(parent, "plain" if is_format else _derived(form))
        if isinstance(parent, ast.Call):
            if node is not parent.func:
                return self._passed(parent, node, form)
            is_pure = is_pure_method(parent, getattr(node, "attr", ""))
            if form == "chosen" and any(code_of(one) for _, one in callees_of(parent, self._objects)):
                return "decides"  # a branch may choose any object, whose method only has the name of a number's
            return self.use(parent, form) if is_pure else escape(form)
        if isinstance(parent, ast.Attribute):
            is_view = parent.attr in ("items", "values", "append", "extend")
            is_layout = form == "held" and parent.attr in ("shape", "dtype", "ndim", "returncode", "check_returncode")
            return "shown" if is_layout else self.use(parent, form if is_view else _derived(form))
        if isinstance(parent, (ast.keyword, ast.Starred)):
            return self.use(parent, form if isinstance(parent, ast.keyword) else _derived(form))
        if isinstance(parent, ast.Subscript) and node is parent.value:
            return self.use(parent, _derived(form)) if isinstance(parent.ctx, ast.Load) else "shown"
        if _holds(parent, node):
            return self.use(parent, _held(form))
        if isinstance(parent, ast.UnaryOp) or (isinstance(parent, ast.IfExp) and node is not parent.test):
            return self.use(parent, form)
        if node is getattr(parent, "iter", None) and form in ("traced", "held"):
            return self._stored(getattr(parent, "target"), _derived(form))  # noqa: B009
        return self._in_statement(parent, node, form)

    def tests_of(self, node: ast.AST, unusual: Any) -> Use:
        """Follows what is `unusual` only if a value is not finite. It is right as it is, so only its tests matter."""
        parent = self._variables.parents[node]
        if unusual is UNRESOLVED or (node, "assumed") in self._followed:
            return "shown"
        self._followed.add((node, "assumed"))
        if isinstance(parent, ast.Assign):
            return worst(self._tests_of_target(target, unusual) for target in parent.targets)
        if isinstance(parent, ast.NamedExpr):
            return worst([self._tests_of_target(parent.target, unusual), self.tests_of(parent, unusual)])
        if isinstance(parent, ast.Return) and self._variables.scope_of(node) is self._objects.function:
            self.unusual.add(unusual)
        elif isinstance(parent, ast.Compare) and unusual is None and _is_comparison_with_none(parent):
            self._known[parent] = isinstance(parent.ops[0], ast.IsNot)
            return self.use(parent, "assumed")
        elif is_tested(node, parent) and (unusual is None or type(unusual) is bool):
            self._known[node] = not unusual
            return self.use(node, "assumed")
        return "shown"

    def _tests_of_target(self, target: ast.expr, unusual: Any) -> Use:
        if isinstance(target, ast.Tuple) and isinstance(unusual, tuple):
            return worst(self._tests_of_target(*pair) for pair in zip(target.elts, unusual, strict=False))
        loads = self._variables.named(target.id, target).loads if isinstance(target, ast.Name) else []
        return worst(self.tests_of(load, unusual) for load in loads)

    def _in_statement(self, parent: ast.AST, node: ast.AST, form: Form) -> Use:
        if isinstance(parent, ast.Assign):
            return worst(self._stored(target, form) for target in parent.targets)
        if isinstance(parent, ast.AugAssign):
            if form != "traced" and only_scales(parent.target, self._objects):
                return "shown"
            return self._stored(parent.target, _derived(form), is_changed=True)
        if isinstance(parent, (ast.AnnAssign, ast.NamedExpr)):
            further = self.use(parent, form) if isinstance(parent, ast.NamedExpr) else "shown"
            return worst([self._stored(parent.target, form), further])
        if isinstance(parent, (ast.Return, ast.Lambda)) and self._variables.scope_of(node) is self._objects.function:
            self.returned.add((form, self._outcome(node, form)))
            return "kept" if form == "traced" else "shown"
        if form == "traced":
            return "kept"
        if isinstance(parent, (ast.If, ast.IfExp, ast.BoolOp, ast.Assert)):
            return self._tested(parent, node, _bare(form))
        is_part = isinstance(parent, (ast.FormattedValue, ast.JoinedStr, ast.Compare))
        return self.use(parent, _bare(form)) if is_part else "decides"

    def _outcome(self, node: ast.AST, form: Form) -> Any:
        return Outcomes(self._known, self._objects, is_assumed=form == "assumed").of(node)

    def _tested(self, parent: ast.If | ast.IfExp | ast.BoolOp | ast.Assert, node: ast.AST, form: Form) -> Use:
        """A test is harmless if no kernel or size depends on which way it goes."""
        if isinstance(parent, ast.Assert) and self._reading.excuses_asserts:
            return "shown"
        self._reading.assumes_finite |= form == "assumed"
        fork = Fork(parent, node, self._outcome(node, form), self._objects, is_assumed=form == "assumed")
        if fork.matters:
            return "decides"
        self._reading.would_save |= fork.would_save
        self._reading.would_raise |= fork.would_raise
        form = form if form == "assumed" else "chosen"
        uses: list[Use] = ["filed" if fork.files else "shown", *(self._changes(*one, form) for one in fork.changed)]
        self.returned.update([(form, None)] if fork.returns_flag else [])
        if form == "assumed" and (parent, "chosen") not in self._followed:
            self._followed.add((parent, "chosen"))
            uses += self._if_not_finite(parent, fork)
        return worst([*uses, self.use(parent, form) if fork.is_value else "shown"])

    def _if_not_finite(self, test: ast.AST, fork: Fork) -> list[Use]:
        """Follows the signs that a guard leaves for later code, which may then try again with another kernel."""
        uses = [self.tests_of(load, kept) for load, kept in fork.unset_flags()]
        uses += [self.use(comparison, "assumed") for comparison in fork.compared_scales()]
        if isinstance(test, ast.IfExp):
            return uses + [self.tests_of(test, one) for one in fork.unusual_results()]
        self.unusual.update(fork.unusual_results())
        return uses

    def _changes(self, target: ast.expr, objects: Objects, form: Form) -> Use:
        """Follows something that a branch changes, since its value now depends on the one that was read."""
        if (target, form) in self._changed:
            return "shown"
        self._changed.add((target, form))
        flow = self if objects is self._objects else Flow(objects, self._reading, {}, self)
        holder = target
        while isinstance(holder, ast.Subscript):
            holder = holder.value
        if not isinstance(holder, ast.Attribute):
            use = flow._stored(target, form, is_changed=isinstance(getattr(target, "ctx", None), ast.Load))
            return "decides" if flow is not self and flow.returned else use
        if (loads := loads_of_attribute(holder, objects)) is None:
            return "decides"
        flows = [(load, Flow(where, self._reading, {}, self)) for load, where in loads]
        use = worst(flow.use(load, form) for load, flow in flows)
        return "decides" if any(flow.returned for _, flow in flows) else use

    def _passed(self, call: ast.Call, argument: ast.AST | None, form: Form) -> Use:
        effect = effect_of(call, self._objects)
        if form != "traced" and self._has_other_callees(call):
            return "decides"
        if form in ("traced", "held") and self._objects.of(call.func) is len:
            return "shown"
        if form == "chosen" and _LOADS_WEIGHTS.fullmatch(" ".join(identity_of(self._objects.of(call.func)))):
            return "shown"  # the weights have marks of their own
        if is_finite_check(call, self._objects):
            return self.use(call, "assumed")
        if form == "assumed" and any(self._objects.of(call.func) is one for one in (torch.tensor, torch.as_tensor)):
            return "shown"  # a flag for the other ranks
        if effect == "rearranges":
            return self.use(call, _held(form) if isinstance(argument, ast.keyword) else form)
        if effect == "converts" and form == "traced":
            return worst(["kept", self.use(call, form)])
        if form == "traced" and identity_of(self._objects.of(call.func))[0] == "math":  # which may raise an error
            return worst(["kept", self.use(call, _bare(form))])
        if effect in ("converts", "computes"):
            return self.use(call, _bare(form))
        if effect == "collects" and isinstance(call.func, ast.Attribute):
            is_one_item = call.func.attr.startswith("append")
            return self._stored(call.func.value, _held(form) if is_one_item else _derived(form), is_changed=True)
        if effect == "unknown" and form != "traced" and only_scales(call, self._objects):
            return "shown"
        if effect == "unknown":
            return self._entered(call, argument, form) if argument else escape(form)
        return "filed" if effect == "files" else "decides"

    def _has_other_callees(self, call: ast.Call) -> bool:
        """A loop over loggers may call other functions than the one that its name holds now."""
        if (current := self._objects.of(call.func)) is UNRESOLVED:
            return False
        others = (one for _, one in callees_of(call, self._objects) if code_of(one) is not code_of(current))
        return any(code_of(one) and not keeps_records(one) for one in others)

    def _entered(self, call: ast.Call, argument: ast.AST, form: Form) -> Use:
        """Follows the value into a Python function, and out again if that returns it."""
        callee = self._objects.of(call.func)
        code = code_of(callee)
        if code is None or self._depth >= _DEEPEST_CALL or sites.is_machinery(code.co_filename):
            return escape(form)
        given = arguments_by_parameter(callee, call)
        name = next((name for name, nodes in given.items() if any(argument is node for node in nodes)), None)
        if name is None or (objects := inside_call(callee, call, self._objects)) is None:
            return escape(form)
        inner, function = Flow(objects, self._reading, {}, self), objects.function
        variable = objects.variables.named(name, getattr(function, "body")[0])  # noqa: B009
        use = inner._named(variable, _held(form) if name in gathering(function) else form)
        return worst([use, *(self.use(call, one) for one, _ in inner.returned)])

    def _stored(self, target: ast.AST, form: Form, *, is_changed: bool = False, is_nested: bool = False) -> Use:
        """With `is_changed`, the target's object is changed in place, so any other name for it gets the value too."""
        if isinstance(target, ast.Subscript):
            return self._stored(
                target.value, _held(form), is_changed=True, is_nested=is_changed and not self._is_number(target)
            )
        if isinstance(target, (ast.Tuple, ast.List)):
            return worst(self._stored(one, _derived(form)) for one in target.elts)
        if isinstance(target, ast.Attribute) and form == "traced":  # the file may hand it to code that does not ask
            uses: list[Use] = ["kept", self._all(target.attr, self._variables.attributes[target.attr], form)]
            for node, objects in roundings_of(target.attr, len(sys.modules)):
                flow = Flow(objects, self._reading, {}, self)
                uses += [flow.use(node, "plain"), "decides" if flow.returned else "shown"]
            return worst(uses)
        if not isinstance(target, ast.Name):
            return escape(form)
        variable = self._variables.named(target.id, target)
        is_own = (
            not is_changed
            or self._is_number(target)
            or self._variables.holds_own_object(variable, throughout=is_nested)
        )
        return worst([self._named(variable, form), "shown" if is_own else escape(form)])

    def _is_number(self, target: ast.AST) -> bool:
        return isinstance(self._objects.of(target), (int, float, str))

    def _named(self, variable: Variable, form: Form) -> Use:
        is_in_sight = self._variables.is_in_sight(variable, is_main=self._objects.is_main)
        return worst([self._all(variable, variable.loads, form), "shown" if is_in_sight else escape(form)])

    def _all(self, holder: object, loads: Iterable[ast.AST], form: Form) -> Use:
        if (holder, form) in self._followed:
            return "shown"
        self._followed.add((holder, form))
        return worst(self.use(load, form) for load in loads)


def _is_comparison_with_none(node: ast.Compare) -> bool:
    return isinstance(node.ops[0], (ast.Is, ast.IsNot)) and getattr(node.comparators[0], "value", True) is None


def _holds(parent: ast.AST, node: ast.AST) -> bool:
    if isinstance(parent, (ast.Dict, ast.DictComp)):
        return node in (parent.values if isinstance(parent, ast.Dict) else [parent.value])
    return isinstance(parent, (ast.Tuple, ast.List, ast.ListComp, ast.GeneratorExp)) and not isinstance(
        node, ast.Starred
    )


def _held(form: Form) -> Form:
    return form if form in ("traced", "assumed", "chosen") else "held"


def _derived(form: Form) -> Form:
    return form if form in ("traced", "assumed", "chosen") else "plain"


def _bare(form: Form) -> Form:
    return form if form == "assumed" else "plain"


def escape(form: Form) -> Use:
    return "kept" if form == "traced" else "decides"


def worst(uses: Iterable[Use]) -> Use:
    found: set[Use] = set()
    for use in uses:
        if use == "decides":
            return use
        found.add(use)
    return max({*found, "kept_and_filed" if {"kept", "filed"} <= found else "shown"}, key=get_args(Use).index)


_MAKES_TEXT = ("__str__", "__repr__", "__format__", "__rich__", "format", "formatMessage", "filter")
_LIBRARY = re.compile(r"transformers\.trainer|\w+")  # the models of transformers are no part of its Trainer
# What these do with a value depends on the call that leads to them.
_FORWARDS = re.compile(
    r"torch\.(overrides|_tensor|utils\._device)$|(numpy|json|pprint|statistics|reprlib|dataclasses)(\.|$)"
)


def reading_frame() -> FrameType:
    def forwards(frame: FrameType) -> bool:
        is_generated = frame.f_code.co_filename == "<string>" and frame.f_code.co_name == "__repr__"
        return is_generated or bool(_FORWARDS.match(frame.f_globals.get("__name__") or ""))

    return next(frame for frame in sites.frames() if not forwards(frame))


def use_of_read(frame: FrameType, reading: Reading, form: Form) -> Use:
    if reading.how == "__index__":  # it counts or sizes something, as in `trange`, unless a logger's `%d` asks for it
        is_formatted = any(isinstance(node, ast.BinOp) for node in running_nodes(frame, reading.how))
        return "shown" if is_formatted and LOGGERS.match(frame.f_globals.get("__name__") or "") else "decides"
    return _use_in(frame, reading.how, form, reading, reading.value, is_returned=False)


def _use_in(frame: FrameType, callee: str, form: Form, reading: Reading, value: Any, *, is_returned: bool) -> Use:
    module = frame.f_globals.get("__name__") or ""
    if is_returned and module.startswith("_pytest.fixtures"):
        return escape(form)
    # A logger passes on what a function returns to it, as `tqdm(map(...))` does, unless it has asked for a text.
    is_logged = LOGGERS.match(module) and (not is_returned or callee in _MAKES_TEXT)
    if is_logged or _is_bookkeeping(frame):
        return "shown"
    tested = tested_nodes(frame) if callee == "__bool__" else []
    if not (nodes := tested or running_nodes(frame, callee)):
        return escape(form)
    objects = objects_in(frame, nodes[0])
    while outer := outside_comprehension(frame):
        frame = outer
    flow = Flow(objects, reading, {node: value for node in nodes if tested or _gives_it(node, callee)})
    uses = [
        flow.use(node, form) if tested else flow.result_of(node, callee, form, is_returned=is_returned)
        for node in nodes
    ]
    if worst(uses).startswith("kept"):  # `%` takes a float unasked, so any in the file may be where this one ends
        uses += [flow.use(node, "plain") for node in objects.variables.float_formats]
    name = frame.f_code.co_name
    caller = frame.f_back if getattr(objects.function, "name", "<lambda>") == name else None
    for one, result in flow.returned:
        uses.append(_use_in(caller, name, one, reading, result, is_returned=True) if caller else escape(one))
    return worst([*uses, *(_tests_in(caller, name, reading, one) for one in flow.unusual if caller)])


def _tests_in(frame: FrameType, callee: str, reading: Reading, unusual: Any) -> Use:
    """Follows a result that is `unusual` only if a value is not finite, such as the None of a failed attempt."""
    uses: list[Use] = []
    for node in running_nodes(frame, callee):
        flow = Flow(objects_in(frame, node), reading, {})
        uses.append(flow.tests_of(node, unusual))
        if caller := frame.f_back:
            name = frame.f_code.co_name
            uses += [_tests_in(caller, name, reading, one) for one in flow.unusual]
            uses += [_use_in(caller, name, one, reading, result, is_returned=True) for one, result in flow.returned]
    return worst(uses)


def _is_bookkeeping(frame: FrameType | None) -> bool:
    """Tells whether the read is a bookkeeper's, or that of another part of its library that it calls."""
    library = _LIBRARY.match(frame.f_globals.get("__name__") or "") if frame else None
    while frame and library and (module := frame.f_globals.get("__name__") or "").startswith(library[0]):
        if BOOKKEEPERS.match(f"{module} {frame.f_code.co_name}"):
            return True
        frame = frame.f_back
    return False


def _gives_it(node: ast.AST, callee: str) -> bool:
    """Tells whether the expression's value is the very one that was read."""
    if isinstance(node, ast.Compare):
        return len(node.ops) == 1 and not isinstance(node.ops[0], (ast.In, ast.NotIn)) and callee != "__bool__"
    return isinstance(node, ast.Call) and called_name(node) in (callee, callee.strip("_"))
