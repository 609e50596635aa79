"""Finds a launch in a Python file, with the expression that gives each argument, and the variables around it."""

import ast
from collections.abc import Iterator
from typing import Any

from shmemdoctor.patching.source_files import SourceFile, UnpatchableError
from shmemdoctor.patching.wording import Arguments
from shmemdoctor.source.syntax import called_name

# A call of one of these has no effect, so a patch may make it a second time.
_BUILT_IN = {"min", "max", "len", "int", "bool", "abs", "getattr", "isinstance", "hasattr", "str", "float", "get"}
_ARITHMETIC = {"cdiv", "next_power_of_2", "ceil", "log2", "bit_length"}
_OF_TENSORS = {"size", "stride", "dim", "numel", "element_size", "is_contiguous"}
_PURE_CALLS = _BUILT_IN | _ARITHMETIC | _OF_TENSORS
_WRAPPERS = ("wrap_triton", "capture_triton")
_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Module)
_SIMPLE = (ast.Expr, ast.Assign, ast.AnnAssign, ast.AugAssign, ast.Return)
# What lies in one of these may run later, often or never, so its arguments cannot be read before the statement.
_DEFERRING = (ast.Lambda, ast.IfExp, ast.BoolOp, ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
_LOOSE = (ast.IfExp, ast.BoolOp, ast.Compare, ast.UnaryOp, ast.Lambda)


class Site(Arguments):
    def __init__(self, file: SourceFile, line: int, kernel: ast.FunctionDef) -> None:
        super().__init__(file, kernel)
        every: Iterator[Any] = (node for node in ast.walk(file.tree) if isinstance(node, ast.Call))
        calls = [one for one in every if isinstance(one.func, ast.Subscript) and one.lineno <= line <= one.end_lineno]
        calls = [one for one in calls if kernel.name in names_in(one.func.value)] or calls
        if len(calls) != 1:
            raise UnpatchableError("its line is not one launch of the form kernel[grid](...)")
        self.kernel, self.call = kernel.name, calls[0]
        around = list(file.around(self.call))
        self.statement = next(node for node in around if isinstance(node, ast.stmt))
        within = around[: around.index(self.statement)]
        if not isinstance(self.statement, _SIMPLE) or any(isinstance(node, _DEFERRING) for node in within):
            raise UnpatchableError("the launch is part of an expression that may not make it at once")
        self.scope = next(node for node in around if isinstance(node, _SCOPES))
        self.loops = [node for node in around[: around.index(self.scope)] if isinstance(node, (ast.For, ast.While))]
        self.kernel_tests = self._tests_for(kernel.name)
        self.spread = [keyword.value for keyword in self.call.keywords if keyword.arg is None]
        stars = [number for number, node in enumerate(self.call.args) if isinstance(node, ast.Starred)]
        plain = self.call.args[: min(stars, default=None)]
        self.given: dict[str, ast.expr] = dict(zip(self.parameters, plain, strict=False))
        self.given |= {keyword.arg: keyword.value for keyword in self.call.keywords if keyword.arg}
        self._hidden = set(self.parameters) - self.given.keys() if stars else set()

    def source_of(self, name: str) -> ast.expr | None:
        """Returns the argument, or the dictionary that may hold it, or None if it is left to its default."""
        if name in self._hidden or (name not in self.given and len(self.spread) > 1):
            raise UnpatchableError(f"{name} is passed among unpacked arguments")
        return self.given.get(name) or next(iter(self.spread), None)

    def expression(self, name: str) -> str:
        source = self.source_of(name)
        if source is None:
            raise UnpatchableError(f"{name} is not passed at its launch")
        return self.again(source) if name in self.given else self.item(self.again(source), name)

    def varies(self, name: str) -> bool:
        if name not in self.given:
            return bool(self.spread) or name in self._hidden
        node = self.given[name]
        if isinstance(node, ast.Name) and len(bindings := self.bindings_of(node.id)) == 1:
            assignment = next(self.file.around(bindings[0]))
            node = assignment.value if isinstance(assignment, ast.Assign) else node
        return not isinstance(node, ast.Constant)

    def bindings_of(self, name: str) -> list[ast.AST]:
        """Returns what gives the function's own variable a value. For any other name there is nothing."""
        nodes = list(ast.walk(self.scope))
        if any(isinstance(node, (ast.Global, ast.Nonlocal)) and name in node.names for node in nodes):
            return []
        stores = (node for node in nodes if isinstance(node, ast.arg) or isinstance(getattr(node, "ctx", 0), ast.Store))
        named = (node for node in stores if name in (getattr(node, "id", None), getattr(node, "arg", None)))
        return [node for node in named if not self.is_deferred(node)]

    @property
    def other_branches(self) -> list[ast.stmt]:
        """Returns the statements that do not run in a call that makes this launch."""
        holders = [self.statement, *self.file.around(self.statement)]
        choices = (node for node in holders[: holders.index(self.scope)] if isinstance(node, ast.If))
        blocks = (block for node in choices for block in (node.body, node.orelse) if not set(block) & set(holders))
        return [] if self.loops else [statement for block in blocks for statement in block]

    def is_deferred(self, node: ast.AST) -> bool:
        """Tells whether the node lies in an inner function, class or comprehension."""
        scopes = (*_SCOPES, ast.Lambda, ast.ClassDef, ast.comprehension, ast.GeneratorExp)
        return next(one for one in self.file.around(node) if isinstance(one, scopes)) is not self.scope

    def _tests_for(self, name: str) -> list[str]:
        """A variable or a parameter may hold another kernel at the next call, so the patch asks which it is."""
        launched = self.call.func.value
        if isinstance(launched, ast.Call) and called_name(launched) in _WRAPPERS and launched.args:
            launched = launched.args[0]
        root = launched
        while isinstance(root, ast.Attribute):
            root = root.value
        if isinstance(root, ast.Name):
            bindings = self.bindings_of(root.id)
            values = [getattr(next(self.file.around(node)), "value", None) for node in bindings]
            is_made_here = isinstance(self.scope, ast.Module) and len(values) == 1 and isinstance(values[0], ast.Call)
            if not bindings or is_made_here:
                return []
        if name not in self.file.global_names or self.bindings_of(name):
            raise UnpatchableError("its line may launch other kernels too")
        return [f"{self.again(launched)} is {name}"]

    def again(self, node: ast.expr) -> str:
        """Returns the expression as an operand. It will be evaluated once more, so it must have no effect."""
        for part in ast.walk(node):
            may_have_effect = isinstance(part, ast.Call) and called_name(part) not in _PURE_CALLS
            if may_have_effect or isinstance(part, (ast.NamedExpr, ast.Await, ast.Yield)):
                raise UnpatchableError(f"`{ast.unparse(node)}` would have to be evaluated twice")
        is_loose = isinstance(node, _LOOSE) or isinstance(getattr(node, "op", None), (ast.Add, ast.Sub, ast.LShift))
        return f"({self.file.unparsed(node)})" if is_loose else self.file.unparsed(node)

    def fresh(self, name: str) -> str:
        """Returns a name that the function does not use."""
        used = names_in(self.scope) | {node.arg for node in ast.walk(self.scope) if isinstance(node, ast.arg)}
        options = (name, f"fitting_{name}", *(f"fitting_{name}_{number}" for number in range(2, len(used) + 3)))
        return next(option for option in options if option not in used)


def names_in(*nodes: ast.AST) -> set[str]:
    return {part.id for node in nodes for part in ast.walk(node) if isinstance(part, ast.Name)}
