"""Works out what the code at a line does with a number that it reads from a tensor."""

import ast
import functools
import math
from types import FrameType
from typing import Literal

from shmemdoctor.source.syntax import called_name, dotted, is_cast, parents_in, parse_file

Use = Literal["shown", "kept", "decides"]
"""A value is only printed or logged, or is handed on as the same float to code out of sight, or decides."""

_READS = {"item", "tolist", "numpy", "allclose", "equal", "float", "int"}
_SHOWS = {"print", "pprint", "format", "str", "repr", "write", "set_postfix", "set_description", "add_scalar"}
_LOGS = {"log", "debug", "info", "warning", "warn", "error"}
_COLLECTS = {"append", "extend"}
_KEEPS_FLOAT = {"abs", "sum", "list", "tuple", "dict", "enumerate", "zip"}
_COMPUTES = {"float", "int", "bool", "round", "min", "max", "mean", "sorted"}
_NUMERIC_MODULES = {"math", "np", "numpy", "statistics"}
_TRANSPARENT = (
    *(ast.BinOp, ast.UnaryOp, ast.Tuple, ast.List, ast.Dict, ast.Starred, ast.keyword, ast.Attribute),
    *(ast.ListComp, ast.GeneratorExp, ast.DictComp),
)
_ORDER: list[Use] = ["shown", "kept", "decides"]


def use_of_read(frame: FrameType, *, plain: bool, asserted: Use = "decides") -> Use:
    """A `plain` value cannot be followed at run time, so it is never "kept". `asserted` is what an assert counts as."""
    return _use_from(frame, None, plain, asserted)


def _use_from(frame: FrameType | None, callee: str | None, plain: bool, asserted: Use) -> Use:
    """Judges the value that this frame reads, or gets from `callee`. If it is returned, the caller's use counts."""
    if frame is None:
        return _escape(plain)
    use, returned = _use_at(frame.f_code.co_filename, frame.f_lineno, callee, plain, asserted)
    return max(
        [use, *(_use_from(frame.f_back, frame.f_code.co_name, one, asserted) for one in returned)], key=_ORDER.index
    )


@functools.lru_cache(maxsize=4096)
def _use_at(path: str, line: int, callee: str | None, plain: bool, asserted: Use) -> tuple[Use, frozenset[bool]]:
    tree, names = parse_file(path), {callee} if callee else _READS
    calls = [node for node in ast.walk(tree) if isinstance(node, ast.Call) and called_name(node) in names]
    reads = [call for call in calls if call.lineno <= line <= (call.end_lineno or 0) and not is_cast(call)]
    if not reads:
        return _escape(plain) if callee else "decides", frozenset()
    flow = _Flow(tree, reads[0], asserted)
    return max((flow.use(read, plain=plain) for read in reads), key=_ORDER.index), frozenset(flow.returned)


class _Flow:
    def __init__(self, tree: ast.Module, start: ast.AST, asserted: Use) -> None:
        self._parents, self._asserted = parents_in(tree), asserted
        self._followed: set[tuple[ast.AST, str, bool]] = set()
        self._function = self._scope(start)
        self.returned: set[bool] = set()
        """This holds each `plain` with which the value is returned."""

    def use(self, node: ast.AST, *, plain: bool) -> Use:
        """`plain` is set once the value has become an ordinary number, which cannot be followed at run time."""
        parent = self._parents[node]
        if isinstance(parent, (ast.FormattedValue, ast.Expr)) or _is_percent_format(parent):
            return "shown"
        if isinstance(parent, ast.Assert):
            return self._asserted
        if isinstance(parent, ast.Call):
            return self._use_in_call(parent, plain=plain)
        if isinstance(parent, ast.Compare):
            by_identity = all(isinstance(operator, (ast.Is, ast.IsNot)) for operator in parent.ops)
            return "shown" if by_identity else self.use(parent, plain=True)
        if (
            isinstance(parent, _TRANSPARENT)
            or (isinstance(parent, ast.Subscript) and node is parent.value)
            or (isinstance(parent, ast.IfExp) and node is not parent.test)
        ):
            return self.use(parent, plain=plain)
        if isinstance(parent, ast.Assign):
            return max((self._use_of_target(target, plain=plain) for target in parent.targets), key=_ORDER.index)
        if isinstance(parent, (ast.AugAssign, ast.AnnAssign)) or node is getattr(parent, "iter", None):
            return self._use_of_target(getattr(parent, "target"), plain=plain)  # noqa: B009
        # Among other values it cannot be told apart in the caller.
        alone = not isinstance(node, (ast.Tuple, ast.Dict))
        if isinstance(parent, ast.Return) and alone and self._scope(parent) is self._function:
            self.returned.add(plain)
            return "shown" if plain else "kept"
        return _escape(plain) if isinstance(parent, (ast.Return, ast.Yield, ast.Lambda)) else "decides"

    def _use_in_call(self, call: ast.Call, *, plain: bool) -> Use:
        name, module = called_name(call), (dotted(call.func) or ("",))[0]
        from_math = isinstance(call.func, ast.Name) and hasattr(math, name)
        if module in _NUMERIC_MODULES or name in _COMPUTES or from_math:
            return self.use(call, plain=True)
        if name in _SHOWS or name in _LOGS or name == "len":
            return "shown"
        if name in _KEEPS_FLOAT:
            return self.use(call, plain=plain)
        if name in _COLLECTS and isinstance(call.func, ast.Attribute):
            return self._use_of_target(call.func.value, plain=plain)
        return _escape(plain)

    def _use_of_target(self, target: ast.AST, *, plain: bool) -> Use:
        if isinstance(target, ast.Subscript):
            return self._use_of_target(target.value, plain=plain)
        if isinstance(target, (ast.Tuple, ast.List)):
            return max((self._use_of_target(one, plain=plain) for one in target.elts), key=_ORDER.index)
        if not isinstance(target, ast.Name):
            return _escape(plain)
        scope = self._scope(target)
        if (scope, target.id, plain) in self._followed:
            return "shown"
        self._followed.add((scope, target.id, plain))
        nodes = list(ast.walk(scope))
        outlives = any(
            target.id in getattr(node, "names", ()) or (isinstance(node, ast.arg) and node.arg == target.id)
            for node in (nodes if not isinstance(scope, ast.Module) else ())
        )
        named = [node for node in nodes if isinstance(node, ast.Name) and node.id == target.id]
        outlives |= not any(isinstance(node.ctx, ast.Store) for node in named)
        uses = [self.use(node, plain=plain) for node in named if isinstance(node.ctx, ast.Load) and self._is_read(node)]
        return max([*uses, _escape(plain) if outlives else "shown"], key=_ORDER.index)

    def _is_read(self, name: ast.Name) -> bool:
        parent = self._parents[name]
        return not isinstance(getattr(parent, "ctx", None), ast.Store)

    def _scope(self, node: ast.AST) -> ast.AST:
        while not isinstance(node, (ast.Module, ast.FunctionDef, ast.AsyncFunctionDef)):
            node = self._parents[node]
        return node


def _escape(plain: bool) -> Use:
    return "decides" if plain else "kept"


def _is_percent_format(node: ast.AST) -> bool:
    return isinstance(node, ast.BinOp) and isinstance(node.left, ast.Constant) and isinstance(node.left.value, str)
