"""Follows a made-up value from the expression that reads it to all that uses it.

    def accuracy(hits, total):
        return int(hits.sum()) / total

    share = accuracy(hits, 64)
    print(f"{share:.0%}")
    rows = int(share * 64)
    kernel[grid](x, ROWS=rows)

`callers.use_of_read` starts at `int(...)`, in the frame that is running. A `Flow` climbs from each expression to its
parent: the division, then the `return`. A second goes on at the call in the caller's frame, and from the assignment to
every load of `share`. The first load ends in `print`, and is "shown". The second ends, through `rows`, in a call that
cannot be read, and "decides". The worst of them is the answer.
"""

import ast
import inspect
import math
import sys
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch

from shmemdoctor.made_up.branches import Consequences, only_scales
from shmemdoctor.made_up.callees import (
    DEEPEST_CALL,
    callees_of,
    effect_of,
    effect_of_own_method,
    is_plain_operand,
    is_pure_method,
)
from shmemdoctor.made_up.decisions import Fork, Outcomes, Test
from shmemdoctor.made_up.libraries import (
    IF_FINITE,
    WRITES_A_TABLE,
    Does,
    identity_of,
    keeps_records,
    known_of,
)
from shmemdoctor.made_up.uses import Form, HostRead, Use, bare, derived, escaped, held, worst
from shmemdoctor.source.catching import handlers_at
from shmemdoctor.source.syntax import (
    UNRESOLVED,
    called_name,
    calls_in,
    code_of,
    has_source,
    is_tested,
)
from shmemdoctor.source.variables import (
    Objects,
    Variable,
    arguments_by_parameter,
    gathering,
    inside_call,
    loads_of_attribute,
    roundings_of,
)

_MOST_STEPS = 5000


class Flow:
    """Follows a value within one function. It ignores the order of statements, so it may see too many uses."""

    def __init__(
        self, objects: Objects, reading: HostRead, known: dict[ast.AST, Any], outer: "Flow | None" = None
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
            return self._stored(node.target, derived(form), is_changed=True)
        if isinstance(node, ast.Subscript) and isinstance(node.ctx, ast.Store):
            return self._stored(node, form) if _is_of_pandas(node.value, self._objects) else escaped(form)
        if not isinstance(node, ast.Call):
            return self.use(node, form if isinstance(node, (ast.Attribute, ast.Subscript)) else derived(form))
        if called_name(node) == callee:
            return self.use(node, form)
        mapped = (call.args[0] for call in calls_in(node) if called_name(call) == "map" and call.args)
        if any(has_source(self._objects.of(one)) and getattr(one, "id", "") != callee for one in mapped):
            return escaped(form)  # a lazy `map` hands it on before the call returns
        target = self._objects.of(node.func)
        if ordered := _ordered_in_place(node, target):  # as a list of the best few checkpoints is
            return worst([self._stored(ordered, "chosen", is_changed=True), self.use(node, "chosen")])
        has_key = any(keyword.arg == "key" for keyword in node.keywords)
        is_compiled = inspect.isbuiltin(target) or isinstance(target, type) or has_key
        if is_returned and not is_compiled and effect_of(node, self._objects) == "unknown":
            return self.use(node, form)
        if target is UNRESOLVED and WRITES_A_TABLE.fullmatch(called_name(node)) and not is_returned:
            return self._called(node, bare(form))
        if target is UNRESOLVED and isinstance(node.func, ast.Attribute) and is_pure_method(node, node.func.attr):
            return self.use(node, bare(form)) if node.func.attr in ("format", "join") else escaped(form)
        return self._passed(node, None, derived(form))

    def use(self, node: ast.AST, form: Form) -> Use:
        """Follows the value of this expression into the one around it."""
        self._reading.steps += 1
        if self._reading.steps > _MOST_STEPS:
            return escaped(form)
        parent = self._variables.parents[node]
        if isinstance(parent, (ast.Expr, ast.Raise)) or (isinstance(parent, ast.Assert) and node is parent.msg):
            return "shown"
        if isinstance(parent, ast.Compare) and all(isinstance(one, (ast.Is, ast.IsNot)) for one in parent.ops):
            return self.use(parent, form) if form in ("chosen", "assumed") else "shown"
        if isinstance(parent, ast.BinOp):
            return self._operand(parent, node, form)
        if isinstance(parent, ast.Call):
            return self._called(parent, form) if node is parent.func else self._passed(parent, node, form)
        if isinstance(parent, ast.Attribute):
            is_view = parent.attr in ("items", "values", "append", "extend")
            is_layout = form == "held" and parent.attr in ("shape", "dtype", "ndim", "returncode", "check_returncode")
            return "shown" if is_layout else self.use(parent, form if is_view else derived(form))
        if isinstance(parent, (ast.keyword, ast.Starred)):
            return self.use(parent, form if isinstance(parent, ast.keyword) else derived(form))
        if isinstance(parent, ast.Subscript) and node is parent.value:
            return self.use(parent, derived(form)) if isinstance(parent.ctx, ast.Load) else "shown"
        if isinstance(parent, ast.Subscript) and form == "plain" and self._is_lookup_of_a_label(parent):
            return self.use(parent, form)
        if _holds(parent, node):
            return self.use(parent, held(form))
        if isinstance(parent, ast.UnaryOp) or (isinstance(parent, ast.IfExp) and node is not parent.test):
            return self.use(parent, form)
        if isinstance(parent, (ast.For, ast.comprehension)) and node is parent.iter and form != "assumed":
            each = self._stored(parent.target, derived(form))
            return each if form in ("traced", "held") else worst([each, self._repeated(parent)])
        return self._in_statement(parent, node, form)

    def _repeated(self, loop: ast.For | ast.comprehension) -> Use:
        """Follows what a loop does, since the value may set how often it turns."""
        whole = self._variables.parents[loop]
        if isinstance(loop, ast.For):
            body: list[ast.AST] = [*loop.body, *loop.orelse]
        else:
            body = [*loop.ifs, *(part for part in ast.iter_child_nodes(whole) if part is not loop)]
        found = Consequences().of(body, self._objects)
        if found.may_launch or found.raises or any(not isinstance(one, ast.Continue) for one in found.jumps):
            return "decides"
        files = found.files or bool(found.file_names)
        self._reading.chooses_files |= files
        self._reading.skipped_names |= found.file_names
        uses: list[Use] = ["filed" if files else "shown", *(self._changes(*one, "chosen") for one in found.changed)]
        return worst([*uses, "shown" if isinstance(loop, ast.For) else self.use(whole, "plain")])

    def _is_lookup_of_a_label(self, lookup: ast.Subscript) -> bool:
        """Tells whether the value only picks a text or a number, as in `classes[index]`."""
        if isinstance(lookup.ctx, ast.Load) and _is_of_pandas(lookup.value, self._objects):
            return True
        table = lookup.value.elts if isinstance(lookup.value, (ast.List, ast.Tuple)) else self._objects.of(lookup.value)
        if not isinstance(lookup.ctx, ast.Load) or type(table) not in (list, tuple, dict):
            return False
        is_in_handler = any(handler.clause for handler in handlers_at(self._variables.path, lookup.lineno))
        items = table.values() if type(table) is dict else table
        has_zero = type(table) is not dict or 0 in table  # which a made-up index mostly is
        return (
            has_zero and not is_in_handler and all(isinstance(item, (str, int, float, ast.Constant)) for item in items)
        )

    def _operand(self, operation: ast.BinOp, node: ast.AST, form: Form) -> Use:
        is_right = node is operation.right
        if is_right and isinstance(operation.op, (ast.Div, ast.FloorDiv)):
            handlers = handlers_at(self._variables.path, operation.lineno)
            if any(handler.clause or handler.may_catch_any() for handler in handlers):
                return "decides"  # a made-up zero would lead into the handler
        is_for_effect = isinstance(self._variables.parents[operation], ast.Expr)
        if is_for_effect or not is_plain_operand(operation.left if is_right else operation.right, self._objects):
            return escaped(form)
        is_format = is_right and isinstance(operation.op, ast.Mod)  # which takes a float unasked
        return self.use(operation, "plain" if is_format else derived(form))

    def _called(self, call: ast.Call, form: Form) -> Use:
        """Follows a call of one of the value's own methods."""
        if form == "chosen" and any(code_of(one) for _, one in callees_of(call, self._objects)):
            return "decides"  # a branch may choose any object, whose method only has the name of a number's
        effect = effect_of_own_method(call, self._objects) if isinstance(call.func, ast.Attribute) else "exports"
        if effect == "computes":
            return self.use(call, form)
        return "filed" if effect == "files" else escaped(form)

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
        if isinstance(parent, ast.withitem) and form == "plain":  # a file that is read back
            return self._stored(parent.optional_vars, form) if parent.optional_vars else "shown"
        if isinstance(parent, ast.AugAssign):
            if form != "traced" and only_scales(parent.target, self._objects):
                return "shown"
            return self._stored(parent.target, derived(form), is_changed=True)
        if isinstance(parent, (ast.AnnAssign, ast.NamedExpr)):
            further = self.use(parent, form) if isinstance(parent, ast.NamedExpr) else "shown"
            return worst([self._stored(parent.target, form), further])
        if isinstance(parent, (ast.Return, ast.Lambda)) and self._variables.scope_of(node) is self._objects.function:
            self.returned.add((form, self._outcome(node, form)))
            return "kept" if form == "traced" else "shown"
        if form == "traced":
            return "kept"
        if isinstance(parent, Test):
            return self._tested(parent, node, bare(form))
        is_key = isinstance(parent, (ast.Dict, ast.DictComp, ast.Set, ast.SetComp))  # on which the length depends too
        is_part = is_key or isinstance(parent, (ast.FormattedValue, ast.JoinedStr, ast.Compare))
        return self.use(parent, bare(form)) if is_part else "decides"

    def _outcome(self, node: ast.AST, form: Form) -> Any:
        return Outcomes(self._known, self._objects, is_assumed=form == "assumed").of(node)

    def _tested(self, parent: Test, node: ast.AST, form: Form) -> Use:
        """A test is harmless if no kernel or size depends on which way it goes."""
        if isinstance(parent, ast.Assert) and self._reading.excuses_asserts:
            return "shown"
        self._reading.assumes_finite |= form == "assumed"
        fork = Fork(parent, node, self._outcome(node, form), self._objects, is_assumed=form == "assumed")
        if fork.matters:
            return "decides"
        self._reading.would_save |= fork.would_save
        self._reading.would_raise |= fork.would_raise
        self._reading.chooses_files |= fork.files
        self._reading.skipped_names |= fork.skipped_names
        form = form if form == "assumed" else "chosen"
        uses: list[Use] = ["filed" if fork.files else "shown", *(self._changes(*one, form) for one in fork.changed)]
        if fork.returns_flag:
            self.returned.add((form, None))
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
        holder = target
        while isinstance(holder, ast.Subscript):
            holder = holder.value
        if isinstance(holder, ast.Attribute):
            loads = loads_of_attribute(holder, objects)
            return "decides" if loads is None else self._elsewhere(loads, form)
        flow = self if objects is self._objects else Flow(objects, self._reading, {}, self)
        is_receiver = isinstance(getattr(target, "ctx", None), ast.Load)
        is_augmented = isinstance(target, ast.Name) and isinstance(objects.variables.parents[target], ast.AugAssign)
        use = flow._stored(target, form, is_changed=is_receiver or is_augmented)
        return "decides" if flow is not self and flow.returned else use

    def _elsewhere(self, places: list[tuple[ast.AST, Objects]], form: Form) -> Use:
        """Follows expressions in other functions. Their callers are not known, so one that returns it decides."""
        flows = [(node, Flow(objects, self._reading, {}, self)) for node, objects in places]
        use = worst(flow.use(node, form) for node, flow in flows)
        return "decides" if any(flow.returned for _, flow in flows) else use

    def _passed(self, call: ast.Call, argument: ast.AST | None, form: Form) -> Use:
        """Follows the value into a call. Without `argument`, it reaches the callee through compiled code."""
        callee, effect = self._objects.of(call.func), effect_of(call, self._objects)
        if form != "traced" and self._has_other_callees(call):
            return "decides"
        if form in ("traced", "held") and (callee is len or callee is isinstance):
            return "shown"
        if callee is isinstance:
            return self.use(call, bare(form))
        if form == "chosen" and Does.LOAD_WEIGHTS in known_of(callee):
            return "shown"  # the weights have marks of their own
        if form in ("chosen", "plain") and Does.LOAD_CHECKPOINT in known_of(callee):
            return self.use(call, "chosen")
        if form in ("chosen", "plain") and Does.TIDY_FILES in known_of(callee):
            self._reading.chooses_files = True
            return "filed"
        name = called_name(call)
        if name in IF_FINITE and any(callee is getattr(home, name, None) for home in (math, np, torch)):
            return self.use(call, "assumed")
        if form == "assumed" and (callee is torch.tensor or callee is torch.as_tensor):
            return "shown"  # a flag for the other ranks
        if effect == "rearranges":
            return self.use(call, held(form) if isinstance(argument, ast.keyword) else form)
        if effect == "converts" and form == "traced":
            return worst(["kept", self.use(call, form)])
        if form == "traced" and identity_of(callee)[0] == "math":  # which may raise an error
            return worst(["kept", self.use(call, bare(form))])
        if effect in ("converts", "computes"):
            return self.use(call, bare(form))
        if effect == "collects" and isinstance(call.func, ast.Attribute):
            is_one_item = call.func.attr.startswith("append")
            return self._stored(call.func.value, held(form) if is_one_item else derived(form), is_changed=True)
        if effect == "unknown" and form != "traced" and only_scales(call, self._objects):
            return "shown"
        if effect == "unknown":
            return self._entered(call, argument, form) if argument else escaped(form)
        return "filed" if effect == "files" else "decides"

    def _has_other_callees(self, call: ast.Call) -> bool:
        """A loop over loggers may call other functions than the one that its name holds now."""
        current = self._objects.of(call.func)
        if current is UNRESOLVED:
            return False
        others = (one for _, one in callees_of(call, self._objects) if code_of(one) is not code_of(current))
        return any(code_of(one) and not keeps_records(one) for one in others)

    def _entered(self, call: ast.Call, argument: ast.AST, form: Form) -> Use:
        """Follows the value into a Python function, and out again if that returns it."""
        callee = self._objects.of(call.func)
        is_followed = has_source(callee) and self._depth < DEEPEST_CALL
        objects = inside_call(callee, call, self._objects) if is_followed else None
        given = arguments_by_parameter(callee, call) if objects else {}
        name = next((name for name, nodes in given.items() if any(argument is node for node in nodes)), None)
        if objects is None or name is None:
            return escaped(form)
        inner = Flow(objects, self._reading, {}, self)
        variable = objects.variables.named(name, objects.body[0])
        use = inner._named(variable, held(form) if name in gathering(objects.function) else form)
        return worst([use, *(self.use(call, one) for one, _ in inner.returned)])

    def _stored(self, target: ast.AST, form: Form, *, is_changed: bool = False, is_nested: bool = False) -> Use:
        """With `is_changed`, the target's object is changed in place, so any other name for it gets the value too."""
        if (
            isinstance(target, ast.Attribute)
            and target.attr in ("loc", "iloc")
            and _is_of_pandas(target, self._objects)
        ):
            target = target.value
        if isinstance(target, ast.Subscript):
            is_nested = is_changed and not self._is_number(target)
            return self._stored(target.value, held(form), is_changed=True, is_nested=is_nested)
        if isinstance(target, (ast.Tuple, ast.List)):
            return worst(self._stored(one, derived(form)) for one in target.elts)
        if isinstance(target, ast.Attribute) and form == "traced":  # the file may hand it to code that does not ask
            in_file = self._all(target.attr, self._variables.attributes[target.attr], form)
            return worst(["kept", in_file, self._elsewhere(roundings_of(target.attr, len(sys.modules)), "plain")])
        if not isinstance(target, ast.Name):
            return escaped(form)
        variable = self._variables.named(target.id, target)
        in_place = is_changed and not self._is_number(target)
        is_shared = in_place and not self._objects.holds_own_object(variable, throughout=is_nested)
        return worst([self._named(variable, form), escaped(form) if is_shared else "shown"])

    def _is_number(self, target: ast.AST) -> bool:
        return isinstance(self._objects.of(target), (int, float, str))

    def _named(self, variable: Variable, form: Form) -> Use:
        is_in_sight = self._objects.is_in_sight(variable)
        return worst([self._all(variable, variable.loads, form), "shown" if is_in_sight else escaped(form)])

    def _all(self, holder: object, loads: Iterable[ast.AST], form: Form) -> Use:
        if (holder, form) in self._followed:
            return "shown"
        self._followed.add((holder, form))
        return worst(self.use(load, form) for load in loads)


def _is_of_pandas(node: ast.expr, objects: Objects) -> bool:
    table = objects.of(node.value if isinstance(node, ast.Attribute) else node)
    return (table if isinstance(table, type) else type(table)).__module__.partition(".")[0] == "pandas"


def _ordered_in_place(call: ast.Call, callee: Any) -> ast.expr | None:
    module, name = identity_of(callee)
    if module == "_heapq" and call.args:
        return call.args[0]
    return (
        call.func.value
        if (module, name) == ("builtins", "list.sort") and isinstance(call.func, ast.Attribute)
        else None
    )


def _is_comparison_with_none(node: ast.Compare) -> bool:
    return isinstance(node.ops[0], (ast.Is, ast.IsNot)) and getattr(node.comparators[0], "value", True) is None


def _holds(parent: ast.AST, node: ast.AST) -> bool:
    if isinstance(parent, (ast.Dict, ast.DictComp)):
        return node in (parent.values if isinstance(parent, ast.Dict) else [parent.value])
    is_sequence = isinstance(parent, (ast.Tuple, ast.List, ast.ListComp, ast.GeneratorExp))
    return is_sequence and not isinstance(node, ast.Starred)
