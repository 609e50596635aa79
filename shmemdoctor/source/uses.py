"""Follows a made-up value through the code that reads it. It decides something, unless it is seen only to be shown."""

import ast
import inspect
import re
from collections import ChainMap
from collections.abc import Iterable
from types import FrameType
from typing import Any, Literal, get_args

from shmemdoctor.source import sites, syntax
from shmemdoctor.source.callees import LOGGERS, effect_of, is_plain_operand, is_pure_method
from shmemdoctor.source.running import running_nodes
from shmemdoctor.source.syntax import UNRESOLVED, called_name
from shmemdoctor.source.variables import Objects, Variable, variables_in

Use = Literal["shown", "filed", "kept", "kept_and_filed", "decides"]
"""A value is printed or logged, or written to a file, or is kept as a float that reports its later uses, or decides."""
Form = Literal["traced", "held", "plain"]
"""A value is a float that reports its uses, or is in a container whose length does not depend on it, or is neither."""

_DEEPEST_CALL = 4
# What these do with a value depends on the call that leads to them.
_FORWARDS = re.compile(
    r"torch\.(overrides|_tensor|utils\._device)$|(numpy|json|pprint|statistics|reprlib|dataclasses)(\.|$)"
)
_COMPREHENSIONS = ("<listcomp>", "<dictcomp>", "<setcomp>", "<genexpr>")


def reading_frame() -> FrameType:
    def forwards(frame: FrameType) -> bool:
        is_generated = frame.f_code.co_filename == "<string>" and frame.f_code.co_name == "__repr__"
        return is_generated or bool(_FORWARDS.match(frame.f_globals.get("__name__") or ""))

    return next(frame for frame in sites.frames() if not forwards(frame))


def use_of_read(frame: FrameType, how: str, form: Form, asserted: Use = "decides") -> Use:
    """`how` names the method that reads the value, and `asserted` is what an assert counts as."""
    return _use_in(frame, how, form, asserted, is_returned=False)


def _use_in(frame: FrameType, callee: str, form: Form, asserted: Use, *, is_returned: bool) -> Use:
    if LOGGERS.match(frame.f_globals.get("__name__") or ""):
        return "shown"
    if not (nodes := running_nodes(frame, callee)):
        return _escape(form)
    own, variables = ChainMap(dict(frame.f_locals)), variables_in(syntax.parse_file(frame.f_code.co_filename))
    while frame.f_code.co_name in _COMPREHENSIONS and frame.f_back and frame.f_back.f_globals is frame.f_globals:
        frame = frame.f_back
        own.maps.append(dict(frame.f_locals))
    function = variables.scope_of(nodes[0])
    flow = _Flow(Objects(variables, function, own, frame.f_globals), asserted)
    uses = [flow.result_of(node, callee, form, is_returned=is_returned) for node in nodes]
    if _worst(uses).startswith("kept"):  # `%` takes a float unasked, so any in the file may be where this one ends
        uses += [flow.use(node, "plain") for node in variables.float_formats]
    caller = frame.f_back if getattr(function, "name", "<lambda>") == frame.f_code.co_name else None
    for one in flow.returned:
        uses.append(_use_in(caller, frame.f_code.co_name, one, asserted, is_returned=True) if caller else _escape(one))
    return _worst(uses)


class _Flow:
    """Follows a value within one function. It ignores the order of statements, so it may see too many uses."""

    def __init__(self, objects: Objects, asserted: Use, depth: int = 0) -> None:
        self._objects, self._variables, self._asserted, self._depth = objects, objects.variables, asserted, depth
        self._followed: set[tuple[object, Form]] = set()
        self.returned: set[Form] = set()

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
            return self.use(node, "plain") if node.func.attr in ("format", "join") else _escape(form)
        return self._passed(node, None, _derived(form))

    def use(self, node: ast.AST, form: Form) -> Use:
        parent = self._variables.parents[node]
        if isinstance(parent, (ast.Expr, ast.Raise)) or (isinstance(parent, ast.Assert) and node is parent.msg):
            return "shown"
        if isinstance(parent, ast.Compare) and all(isinstance(one, (ast.Is, ast.IsNot)) for one in parent.ops):
            return "shown"
        if isinstance(parent, ast.BinOp):
            is_divisor = isinstance(parent.op, (ast.Div, ast.FloorDiv)) and node is parent.right
            if is_divisor and any(getattr(block, "handlers", ()) for block in self._variables.around(parent)):
                return "decides"  # a made-up zero would lead into the handler
            is_for_effect = isinstance(self._variables.parents[parent], ast.Expr)
            if is_for_effect or not is_plain_operand(
                parent.left if node is parent.right else parent.right, self._objects
            ):
                return _escape(form)
            is_format = isinstance(parent.op, ast.Mod) and node is parent.right  # which takes a float unasked
            return self.use(parent, "plain" if is_format else _derived(form))
        if isinstance(parent, ast.Call):
            if node is not parent.func:
                return self._passed(parent, node, form)
            return self.use(parent, form) if is_pure_method(parent, getattr(node, "attr", "")) else _escape(form)
        if isinstance(parent, ast.Attribute):
            is_view = parent.attr in ("items", "values", "append", "extend")
            is_layout = form == "held" and parent.attr in ("shape", "dtype", "ndim")
            return "shown" if is_layout else self.use(parent, form if is_view else _derived(form))
        if isinstance(parent, (ast.keyword, ast.Starred)):
            return self.use(parent, form if isinstance(parent, ast.keyword) else _derived(form))
        if isinstance(parent, ast.Subscript) and node is parent.value:
            return self.use(parent, _derived(form)) if isinstance(parent.ctx, ast.Load) else "shown"
        if _holds(parent, node):
            return self.use(parent, _held(form))
        if isinstance(parent, ast.UnaryOp) or (isinstance(parent, ast.IfExp) and node is not parent.test):
            return self.use(parent, form)
        if node is getattr(parent, "iter", None) and form != "plain":
            return self._stored(getattr(parent, "target"), _derived(form))  # noqa: B009
        return self._in_statement(parent, node, form)

    def _in_statement(self, parent: ast.AST, node: ast.AST, form: Form) -> Use:
        if isinstance(parent, ast.Assign):
            return _worst(self._stored(target, form) for target in parent.targets)
        if isinstance(parent, ast.AugAssign):
            return self._stored(parent.target, _derived(form), is_changed=True)
        if isinstance(parent, (ast.AnnAssign, ast.NamedExpr)):
            further = self.use(parent, form) if isinstance(parent, ast.NamedExpr) else "shown"
            return _worst([self._stored(parent.target, form), further])
        if isinstance(parent, (ast.Return, ast.Lambda)) and self._variables.scope_of(node) is self._objects.function:
            self.returned.add(form)
            return "kept" if form == "traced" else "shown"
        if form == "traced":
            return "kept"
        if isinstance(parent, ast.Assert):
            return self._asserted
        picks_text = isinstance(parent, ast.IfExp) and {type(parent.body), type(parent.orelse)} == {ast.Constant}
        is_part = isinstance(parent, (ast.FormattedValue, ast.JoinedStr, ast.Compare))
        return self.use(parent, "plain") if is_part or picks_text else "decides"

    def _passed(self, call: ast.Call, argument: ast.AST | None, form: Form) -> Use:
        effect = effect_of(call, self._objects)
        if form != "plain" and self._objects.of(call.func) is len:
            return "shown"
        if effect == "rearranges":
            return self.use(call, _held(form) if isinstance(argument, ast.keyword) else form)
        if effect == "converts" and form == "traced":
            return _worst(["kept", self.use(call, form)])
        if effect in ("converts", "computes"):
            return self.use(call, "plain")
        if effect == "collects" and isinstance(call.func, ast.Attribute):
            is_one_item = call.func.attr.startswith("append")
            return self._stored(call.func.value, _held(form) if is_one_item else _derived(form), is_changed=True)
        if effect == "unknown":
            return self._entered(call, argument, form) if argument else _escape(form)
        return "filed" if effect == "files" else "decides"

    def _entered(self, call: ast.Call, argument: ast.AST, form: Form) -> Use:
        """Follows the value into a Python function, and out again if that returns it."""
        callee = self._objects.of(call.func)
        code = getattr(callee, "__code__", None)
        if code is None or self._depth == _DEEPEST_CALL or sites.is_machinery(code.co_filename):
            return _escape(form)
        definition = syntax.definition_at(code.co_filename, code.co_firstlineno)
        given = _arguments_by_parameter(callee, call)
        name = next((name for name, nodes in given.items() if any(argument is node for node in nodes)), None)
        if definition is None or name is None:
            return _escape(form)
        gathering = {one.arg for one in (definition.args.vararg, definition.args.kwarg) if one}
        own = {name: self._object_given(nodes[0]) for name, nodes in given.items() if name not in gathering}
        variables = variables_in(syntax.parse_file(code.co_filename))
        inner = _Flow(Objects(variables, definition, own, callee.__globals__), self._asserted, self._depth + 1)
        use = inner._named(variables.named(name, definition.body[0]), _held(form) if name in gathering else form)
        return _worst([use, *(self.use(call, one) for one in inner.returned)])

    def _object_given(self, given: Any) -> Any:
        node = given.value if isinstance(given, ast.keyword) else given
        return self._objects.of(node) if isinstance(node, ast.AST) else node

    def _stored(self, target: ast.AST, form: Form, *, is_changed: bool = False, is_nested: bool = False) -> Use:
        """With `is_changed`, the target's object is changed in place, so any other name for it gets the value too."""
        if isinstance(target, ast.Subscript):
            return self._stored(
                target.value, _held(form), is_changed=True, is_nested=is_changed and not self._is_number(target)
            )
        if isinstance(target, (ast.Tuple, ast.List)):
            return _worst(self._stored(one, _derived(form)) for one in target.elts)
        if isinstance(target, ast.Attribute) and form == "traced":  # the file may hand it to code that does not ask
            return _worst(["kept", self._all(target.attr, self._variables.attributes[target.attr], form)])
        if not isinstance(target, ast.Name):
            return _escape(form)
        variable = self._variables.named(target.id, target)
        is_own = (
            not is_changed
            or self._is_number(target)
            or self._variables.holds_own_object(variable, throughout=is_nested)
        )
        return _worst([self._named(variable, form), "shown" if is_own else _escape(form)])

    def _is_number(self, target: ast.AST) -> bool:
        return isinstance(self._objects.of(target), (int, float, str))

    def _named(self, variable: Variable, form: Form) -> Use:
        is_in_sight = self._variables.is_in_sight(variable, is_main=self._objects.is_main)
        return _worst([self._all(variable, variable.loads, form), "shown" if is_in_sight else _escape(form)])

    def _all(self, holder: object, loads: Iterable[ast.AST], form: Form) -> Use:
        if (holder, form) in self._followed:
            return "shown"
        self._followed.add((holder, form))
        return _worst(self.use(load, form) for load in loads)


def _arguments_by_parameter(callee: Any, call: ast.Call) -> dict[str, list[Any]]:
    """Returns the syntax of each parameter's arguments, and the object itself for a method's `self`."""
    function, own = (callee.__func__, [callee.__self__]) if inspect.ismethod(callee) else (callee, [])
    try:
        named = {str(one.arg): one for one in call.keywords}
        bound = inspect.signature(function, follow_wrapped=False).bind(*own, *call.args, **named).arguments
    except (TypeError, ValueError):
        return {}
    if any(isinstance(one, ast.Starred) for one in call.args) and len(bound) > len(own) + 1:
        return {}
    return {
        name: [*one.values()] if type(one) is dict else [*one] if type(one) is tuple else [one]
        for name, one in bound.items()
    }


def _holds(parent: ast.AST, node: ast.AST) -> bool:
    if isinstance(parent, (ast.Dict, ast.DictComp)):
        return node in (parent.values if isinstance(parent, ast.Dict) else [parent.value])
    return isinstance(parent, (ast.Tuple, ast.List, ast.ListComp, ast.GeneratorExp)) and not isinstance(
        node, ast.Starred
    )


def _held(form: Form) -> Form:
    return "traced" if form == "traced" else "held"


def _derived(form: Form) -> Form:
    return "traced" if form == "traced" else "plain"


def _escape(form: Form) -> Use:
    return "kept" if form == "traced" else "decides"


def _worst(uses: Iterable[Use]) -> Use:
    found: set[Use] = set(uses)
    return max({*found, "kept_and_filed" if {"kept", "filed"} <= found else "shown"}, key=get_args(Use).index)
