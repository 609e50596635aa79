"""Runs a kernel's source on symbolic values. Constexprs keep their real values, so only the live branches are read."""

import ast
import functools
import inspect
import linecache
import operator
import re
from collections.abc import Callable, Sequence
from typing import Any

from shmemdoctor.languages.triton.kernel_source import belongs_to_triton, is_kernel
from shmemdoctor.languages.triton.tiles import operations
from shmemdoctor.languages.triton.tiles.algebra import ONE, TILE, TILE_SIZE, Atom, Poly, opaque
from shmemdoctor.languages.triton.tiles.loops import LoopReader, Variables, variable_of
from shmemdoctor.languages.triton.tiles.operations import BlockPointer, Builtins
from shmemdoctor.languages.triton.tiles.reading import (
    SHARED_LOOP,
    Loop,
    NotUnderstoodError,
    Reading,
    SourceLine,
    Symbol,
)
from shmemdoctor.source import syntax

_DEEPEST_CALL, _MOST_UNROLLED = 16, 16
_RETURNED = "<returned>"
# The names are those of the module `operator`.
_COMPARISONS = ("lt", "le", "gt", "ge", "eq", "ne")
_OPERATORS: dict[type, str] = {
    ast.Add: "add",
    ast.Sub: "sub",
    ast.Mult: "mul",
    ast.Div: "truediv",
    ast.Pow: "pow",
    ast.FloorDiv: "floordiv",
    ast.Mod: "mod",
    ast.LShift: "lshift",
    ast.RShift: "rshift",
    ast.BitAnd: "and_",
    ast.BitOr: "or_",
    ast.BitXor: "xor",
    ast.And: "and_",
    ast.Or: "or_",
    ast.USub: "neg",
    ast.UAdd: "pos",
    ast.Invert: "invert",
    ast.Not: "not_",
    ast.Is: "is_",
    ast.IsNot: "is_not",
    ast.Lt: "lt",
    ast.LtE: "le",
    ast.Gt: "gt",
    ast.GtE: "ge",
    ast.Eq: "eq",
    ast.NotEq: "ne",
}


class Walker:
    """Reads one call of one JIT function. A variable holds a `Symbol`, or whatever the compiler would know."""

    def __init__(self, reading: Reading, function: Any, depth: int = 0) -> None:
        self._reading, self._function, self._depth = reading, function, depth
        self._operations, self._scope = Builtins(reading), syntax.scope_of(function.fn)
        self._variables: Variables = {}

    def call(self, arguments: Sequence[Any], keywords: dict[str, Any]) -> Any:
        if self._depth > _DEEPEST_CALL:
            raise NotUnderstoodError("a recursion")
        bound = inspect.signature(self._function.fn).bind(*arguments, **keywords)
        bound.apply_defaults()
        tree: Any = syntax.parse(self._function.src)
        place = self._reading.place
        result = self._block(tree.body, {name: unwrapped(value) for name, value in bound.arguments.items()})
        self._reading.place = place
        return result.get(_RETURNED)

    def _block(self, statements: Sequence[ast.stmt], variables: Variables) -> Variables:
        self._variables = dict(variables)
        for number, node in enumerate(statements):
            if not belongs_to_triton(self._function):
                self._reading.place = place_of(self._function.fn, node.lineno)
            if isinstance(node, ast.If):
                return self._branch(node, statements[number + 1 :])
            self._statement(node)
            if _RETURNED in self._variables:
                break
        return self._variables

    def _branch(self, node: ast.If, rest: Sequence[ast.stmt]) -> Variables:
        """Reads an `if` and the statements after it, which an arm that returns does not reach."""
        condition, before = self._value(node.test), self._variables
        if not isinstance(condition, Symbol):
            return self._block([*(node.body if condition else node.orelse), *rest], before)
        condition = self._decided(condition)
        ends = [self._block(body, before) for body in (node.body, node.orelse)]
        if any(_RETURNED in end for end in ends):
            one, other = (end if _RETURNED in end else self._block(rest, end) for end in ends)
            return {**other, **one, _RETURNED: self._merged(condition, one.get(_RETURNED), other.get(_RETURNED))}
        one, other = ends
        both = {name: self._merged(condition, one[name], other[name]) for name in one if name in other}
        return self._block(rest, {**one, **other, **both})

    def _decided(self, given: Any) -> Symbol:
        if isinstance(given, Symbol) and TILE in given.poly.leaves:  # as in `if n % TILE:`
            given = self._apply(ast.NotEq(), given, 0)
        condition = self._reading.computed("branch", given)
        for partial in condition.poly.partials:
            if partial.over in self._reading.counters or partial.over.kind != "counter":
                self._reading.object_to("a branch on a reduction over one tile", "unknown")
        return condition

    def _merged(self, condition: Symbol, one: Any, other: Any) -> Any:
        return operations.merged(self._reading, condition, one, other)

    def _statement(self, node: ast.stmt) -> None:
        if isinstance(node, ast.Assign):
            value = self._value(node.value)
            for target in node.targets:
                self._assign(target, value)
        elif isinstance(node, ast.AnnAssign):
            self._assign(node.target, self._value(node.value))
        elif isinstance(node, ast.AugAssign):
            self._assign(node.target, self._apply(node.op, self._value(node.target), self._value(node.value)))
        elif isinstance(node, ast.Return):
            self._variables[_RETURNED] = self._value(node.value)
        elif isinstance(node, ast.Expr):
            self._value(node.value)
        elif isinstance(node, (ast.For, ast.While)):
            self._loop(node)
        elif not isinstance(node, (ast.Pass, ast.Assert)):
            raise NotUnderstoodError(f"a `{type(node).__name__.lower()}` statement")

    def _assign(self, target: ast.expr, value: Any) -> None:
        if isinstance(target, ast.Name):
            self._variables[target.id] = value
        elif isinstance(target, (ast.Tuple, ast.List)):
            for inner, item in zip(target.elts, value, strict=True):
                self._assign(inner, item)
        else:
            raise NotUnderstoodError(f"an assignment to {ast.unparse(target)}")

    def _loop(self, node: ast.For | ast.While) -> None:
        reading, counter = self._reading, Atom("counter")
        counted, is_static = self._bounds(node) if isinstance(node, ast.For) else (self._counted(node), False)
        bounds = counted or [0, Symbol(opaque("while")), 1]

        def trip(at: Any, variables: Variables) -> Variables:
            self._variables = dict(variables)
            if isinstance(node, ast.For):
                self._assign(node.target, at)
            elif not counted:
                reading.place = place
                self._decided(self._value(node.test))
            return self._block(node.body, self._variables)

        place = reading.place
        if is_static and all(isinstance(bound, int) for bound in bounds) and len(range(*bounds)) <= _MOST_UNROLLED:
            for at in range(*bounds):
                self._variables = trip(at, self._variables)
            return
        start, end, step = (reading.lift(bound).poly for bound in bounds)
        if step == ONE and (_is_choice(end, "min", start) or _is_choice(start, "max", end)):
            return  # it never runs
        if start.partials or end.partials:
            reading.doubt("a loop's bounds come from a whole tile, and the masks must hide all that lies beyond them")
        if TILE in step.atoms and step != TILE_SIZE and any(atom.sources for atom in start.coefficient(TILE).atoms):
            raise NotUnderstoodError(SHARED_LOOP)
        if any(TILE in one.end.leaves and _is_choice(start, "either", one.end) for one in reading.loops):
            raise NotUnderstoodError("a loop that takes over from one that a branch may skip")
        loop, assigned = Loop(counter, start, end, step, place), syntax.local_names(ast.Module(node.body, []))
        body = functools.partial(trip, Symbol(variable_of(loop)))
        assigned -= syntax.local_names(node.target) if isinstance(node, ast.For) else set()
        self._variables = LoopReader(reading, loop, self._variables, sorted(assigned), body).read()

    def _bounds(self, node: ast.For) -> tuple[list[Any], bool]:
        """Returns the start, the end and the step of a loop, and whether the compiler unrolls it."""
        call = node.iter
        name = getattr(self._value(call.func), "__name__", "") if isinstance(call, ast.Call) else ""
        if not isinstance(call, ast.Call) or name not in ("range", "static_range"):
            raise NotUnderstoodError("a loop over something other than a range")
        given = [*map(self._value, call.args), *(self._value(one.value) for one in call.keywords if one.arg == "step")]
        if len(given) == 1:
            given.insert(0, 0)
        return [*given, 1][:3], name == "static_range"

    def _counted(self, node: ast.While) -> list[Any]:
        """Returns the start, the end and the step of a `while i < end` whose every trip does one `i += step`."""
        test, assigned = node.test, syntax.local_names(node)
        if not isinstance(test, ast.Compare) or not isinstance(test.ops[0], ast.Lt):
            return []
        steps = [one for one in node.body if getattr(test.left, "id", None) in syntax.local_names(one)]
        if len(steps) != 1 or not isinstance(steps[0], ast.AugAssign) or not isinstance(steps[0].op, ast.Add):
            return []
        fixed = (test.comparators[0], steps[0].value)
        parts = (part for one in fixed for part in ast.walk(one))
        varies = any(isinstance(part, ast.Call) or getattr(part, "id", None) in assigned for part in parts)
        return [] if varies else self._values([test.left, *fixed])

    def _value(self, node: ast.expr | None) -> Any:
        if node is None or isinstance(node, ast.Constant):
            return node and node.value
        if isinstance(node, ast.Name):
            return self._variables[node.id] if node.id in self._variables else unwrapped(self._scope[node.id])
        if isinstance(node, (ast.Tuple, ast.List)):
            return tuple(self._values(node.elts))
        if isinstance(node, ast.BinOp):
            return self._apply(node.op, self._value(node.left), self._value(node.right))
        if isinstance(node, ast.UnaryOp):
            return self._apply(node.op, self._value(node.operand))
        if isinstance(node, ast.Compare) and len(node.ops) == 1:
            return self._apply(node.ops[0], self._value(node.left), self._value(node.comparators[0]))
        if isinstance(node, ast.BoolOp):
            return self._logic(node)
        if isinstance(node, ast.IfExp):
            condition = self._value(node.test)
            if isinstance(condition, Symbol):
                return self._merged(condition, self._value(node.body), self._value(node.orelse))
            return self._value(node.body if condition else node.orelse)
        if isinstance(node, ast.Attribute):
            return self._attribute(self._value(node.value), node.attr)
        if isinstance(node, ast.Subscript):
            return _item(self._value(node.value), self._value(node.slice))
        if isinstance(node, ast.Slice):
            return slice(*map(self._value, (node.lower, node.upper, node.step)))
        if isinstance(node, ast.Call):
            keywords = {str(one.arg): self._value(one.value) for one in node.keywords}
            return self._call(self._value(node.func), self._values(node.args), keywords)
        if isinstance(node, ast.JoinedStr):
            return ""
        raise NotUnderstoodError(f"`{ast.unparse(node)[:40]}`")

    def _values(self, nodes: Sequence[ast.expr]) -> list[Any]:
        groups = (self._value(one.value) if isinstance(one, ast.Starred) else [self._value(one)] for one in nodes)
        return [value for group in groups for value in group]

    def _logic(self, node: ast.BoolOp) -> Any:
        symbolic = []
        for value in map(self._value, node.values):
            if isinstance(value, Symbol):
                symbolic.append(value)
            elif bool(value) == isinstance(node.op, ast.Or):
                return value
        return functools.reduce(functools.partial(self._apply, node.op), symbolic) if symbolic else value

    def _apply(self, kind: ast.AST, *given: Any) -> Any:
        reading, name = self._reading, _OPERATORS[type(kind)]
        if name.startswith("is_") or not any(isinstance(value, Symbol) for value in given):
            return getattr(operator, name)(*given)
        if name not in ("add", "sub", "mul", "floordiv", "neg", "pos") and all(map(_is_known, given)):
            return self._for_both_tiles(getattr(operator, name), given)
        left, right = reading.lift(given[0]), reading.lift(given[-1])
        if name in ("neg", "sub"):
            right = Symbol(-right.poly, right.axes)
        if name in ("neg", "pos"):
            return right
        if name in ("floordiv", "mod"):
            return operations.divide(reading, name, left, right)
        if name in _COMPARISONS:
            return operations.compare(reading, name, left, right)
        rules = {"add": operations.add, "sub": operations.add, "mul": operations.multiply, "and_": operations.both}
        return rules[name](reading, left, right) if name in rules else reading.computed(name, *given)

    def _for_both_tiles(self, function: Callable[..., Any], given: Sequence[Any]) -> Any:
        """A function of constexprs is a constant only if the old tile and the new give the same."""
        old, new = (
            function(*(int(one.poly.at(tile).offset) if isinstance(one, Symbol) else one for one in given))
            for tile in (self._reading.old, self._reading.new)
        )
        if old == new:
            return unwrapped(old)
        if isinstance(old, bool):
            self._reading.object_to("selects other code at this size", "value")
            return old
        return self._reading.tile_dependent()

    def _attribute(self, owner: Any, name: str) -> Any:
        if isinstance(owner, Symbol) and name == "shape":
            return tuple(Symbol(axis.size) if axis.size.atoms else int(axis.size.offset) for axis in owner.axes)
        if isinstance(owner, Symbol) and name == "T":
            return self._operations.trans(owner)
        if not isinstance(owner, (Symbol, BlockPointer)) or name in getattr(owner, "_fields", ()):
            is_cast = name == "to" and isinstance(owner, (int, float))
            return (lambda *_, **__: owner) if is_cast else unwrapped(getattr(owner, name))
        if method := self._operations.find(name):
            return functools.partial(method, owner)
        if name == "value":
            return owner
        if name in ("dtype", "type") or (
            isinstance(owner, Symbol) and getattr(owner.poly.atom, "name", None) == "type"
        ):
            if name in ("shape", "numel"):
                raise NotUnderstoodError("the shape of a type")
            return Symbol(opaque("type"))
        raise NotUnderstoodError(f"`.{name}`")

    def _call(self, callee: Any, arguments: list[Any], keywords: dict[str, Any]) -> Any:
        name, module = getattr(callee, "__name__", ""), str(getattr(callee, "__module__", ""))
        given = [*arguments, *keywords.values()]
        if isinstance(callee, Symbol):  # a question about a type
            return callee
        if isinstance(callee, functools.partial) or module == __name__:
            return callee(*arguments, **keywords)
        is_math = "libdevice" in module or module.endswith("language.math")
        if module.startswith("triton") and (operation := self._operations.find(name, is_math=is_math)):
            return operation(*arguments, **keywords)
        if is_kernel(callee):
            return Walker(self._reading, callee, self._depth + 1).call(arguments, keywords)
        if callee in (min, max) and any(isinstance(value, Symbol) for value in given):
            return functools.reduce(getattr(self._operations, f"{name}imum"), arguments)
        if callee in (len, tuple, list, isinstance, hasattr, print):
            return None if callee is print else callee(*arguments)
        if name == "pointer_type":
            return Symbol(opaque("type"))
        if all(map(_is_known, given)) and not getattr(callee, "__triton_builtin__", False):
            return self._for_both_tiles(functools.partial(callee, **keywords), arguments)
        raise NotUnderstoodError(f"`{name}`")


def unwrapped(value: Any) -> Any:
    return value.value if type(value).__name__ == "constexpr" else value


def _is_choice(bound: Poly, kind: str, option: Poly) -> bool:
    return bound.atom is not None and bound.atom.kind == kind and option in bound.atom.operands


def _is_known(value: Any) -> bool:
    """Tells whether the compiler knows the value."""
    if isinstance(value, (tuple, list)):
        return not any(isinstance(item, Symbol) for item in value)
    return not isinstance(value, Symbol) or (not value.axes and value.poly.atoms == (TILE,))


def _item(owner: Any, key: Any) -> Any:
    if not isinstance(owner, Symbol):
        return unwrapped(owner[key])
    axes = iter(range(len(owner.axes)))
    order = [None if part is None else next(axes) for part in (key if isinstance(key, tuple) else (key,))]
    return operations.rearranged(owner, [*order, *axes])


@functools.lru_cache(maxsize=4096)
def place_of(function: Any, line: int) -> SourceLine:
    """A JIT function's source starts at its `def`, and its code at its first decorator."""
    code = function.__code__
    lines = enumerate(linecache.getlines(code.co_filename)[code.co_firstlineno - 1 :], code.co_firstlineno)
    first = next((number for number, text in lines if re.match(r"\s*def ", text)), code.co_firstlineno)
    return SourceLine(code.co_filename, first + line - 1, f"{function.__name__}+{line - 1}")
