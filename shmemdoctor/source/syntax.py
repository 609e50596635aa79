"""Parses code into syntax trees, and finds the nodes that a line, a function or a running frame stands for."""

import ast
import builtins
import contextlib
import dis
import functools
import itertools
import linecache
import textwrap
from collections import ChainMap
from collections.abc import Callable, Iterable, Iterator, Mapping
from types import CodeType, FrameType, FunctionType, MethodType
from typing import Any, TypeVar

from shmemdoctor.source import sites

UNRESOLVED = object()
"""This stands for an object that the source does not show."""
Definition = ast.FunctionDef | ast.AsyncFunctionDef
Function = Definition | ast.Lambda
_Key = TypeVar("_Key")
_Made = TypeVar("_Made")
# Only these instructions hand their result to the rest of an expression. A jump or a `for` uses it on the spot.
_NODES: dict[tuple[str, ...], tuple[type[ast.AST], ...]] = {
    ("CALL", "PRECALL"): (ast.Call,),
    ("FORMAT_", "CONVERT_VALUE"): (ast.JoinedStr, ast.FormattedValue, ast.BinOp),  # some `%` compile to these too
    ("BINARY_", "INPLACE_"): (ast.BinOp, ast.Subscript, ast.AugAssign),
    ("COMPARE_OP", "CONTAINS_OP"): (ast.Compare,),
    ("LOAD_ATTR", "LOAD_METHOD"): (ast.Attribute,),
    ("STORE_SUBSCR",): (ast.Subscript,),
    ("UNARY_",): (ast.UnaryOp,),
}
_TESTS = ("POP_JUMP_", "JUMP_IF_", "TO_BOOL", "UNARY_NOT")


def one_for_each(make: Callable[[_Key], _Made]) -> Callable[[_Key], _Made]:
    """Nodes are known by identity. `lru_cache` would give a second tree to a second thread, or after an eviction."""
    made: dict[_Key, _Made] = {}
    return lambda key: made[key] if key in made else made.setdefault(key, make(key))


@functools.lru_cache(maxsize=1024)
def parse(source: str) -> ast.AST:
    return ast.parse(textwrap.dedent(source)).body[0]


@functools.lru_cache(maxsize=4096)
def text_of(path: str) -> str:
    """Returns the file's text. Most files need not be parsed, since they lack the word that is looked for."""
    return "".join(linecache.getlines(path))


@one_for_each
def parse_file(path: str) -> ast.Module:
    """Returns the file's tree, which is empty where the source cannot be had."""
    try:
        return ast.parse("".join(linecache.getlines(path)))
    except (SyntaxError, ValueError):
        return ast.Module([], [])


@functools.lru_cache(maxsize=1024)
def definition_at(path: str, line: int) -> Definition | None:
    return next((node for node in functions_at(path, line) if isinstance(node, Definition)), None)


def functions_at(path: str, line: int) -> list[Function]:
    """Returns those that start at the line, which is that of a function's first decorator if it has one."""
    functions = (node for node in ast.walk(parse_file(path)) if isinstance(node, Function))
    return [node for node in functions if _first_line(node) == line]


def _first_line(function: Function) -> int:
    decorators = [] if isinstance(function, ast.Lambda) else function.decorator_list
    return min(one.lineno for one in (function, *decorators))


@functools.lru_cache(maxsize=4096)
def statements_at(path: str, line: int) -> list[ast.stmt]:
    """Returns the statements that hold the line, from the outermost in."""
    statements = (node for node in ast.walk(parse_file(path)) if isinstance(node, ast.stmt))
    return [node for node in statements if node.lineno <= line <= (node.end_lineno or 0)]


def ends_in_jump(block: list[ast.stmt]) -> bool:
    return bool(block) and isinstance(block[-1], (ast.Return, ast.Break, ast.Continue, ast.Raise))


def scope_of(function: Any) -> Mapping[str, Any]:
    """Returns what a Python function can see outside itself."""
    closure = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):
            closure[name] = cell.cell_contents
    return ChainMap(closure, function.__globals__, vars(builtins))


def dotted(node: ast.AST) -> tuple[str, ...] | None:
    """Returns `a.b.c` as its three names."""
    if isinstance(node, ast.Name):
        return (node.id,)
    if not isinstance(node, ast.Attribute):
        return None
    head = dotted(node.value)
    return head and (*head, node.attr)


def resolve(names: tuple[str, ...], scope: Mapping[str, Any]) -> Any:
    value = scope.get(names[0], UNRESOLVED)
    for name in names[1:]:
        value = attribute_of(value, name)
    return value


def attribute_of(owner: Any, name: str) -> Any:
    try:
        return UNRESOLVED if owner is UNRESOLVED else getattr(owner, name, UNRESOLVED)
    except Exception:  # a property or a `__getattr__` of the user's
        return UNRESOLVED


def code_of(callee: Any) -> CodeType | None:
    """Only a Python function or its method has any, whatever another object would answer."""
    function = callee.__func__ if type(callee) is MethodType else callee
    return function.__code__ if type(function) is FunctionType else None


def has_source(callee: Any) -> bool:
    """Tells whether it is a Python function of the user's or of their library's."""
    code = code_of(callee)
    return code is not None and not sites.is_machinery(code.co_filename)


def local_names(tree: ast.AST) -> set[str]:
    stored = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
    return stored | {node.arg for node in ast.walk(tree) if isinstance(node, ast.arg)}


@functools.lru_cache(maxsize=64)
def parents_in(tree: ast.AST) -> dict[ast.AST, ast.AST]:
    return {child: node for node in ast.walk(tree) for child in ast.iter_child_nodes(node)}


def called_name(call: ast.Call) -> str:
    return call.func.attr if isinstance(call.func, ast.Attribute) else getattr(call.func, "id", "")


def arguments_of(call: ast.Call) -> list[ast.expr]:
    return [*call.args, *(keyword.value for keyword in call.keywords)]


def calls_in(*nodes: ast.AST) -> list[ast.Call]:
    return [inner for node in nodes for inner in ast.walk(node) if isinstance(inner, ast.Call)]


def running_nodes(frame: FrameType, callee: str) -> list[ast.AST]:
    """Returns the expression that the frame is evaluating.

    Python 3.10 knows only the line. There the calls that are named `callee` are taken, or else all that fit.
    """
    nodes = _nodes_at(frame.f_code, frame.f_code.co_filename, frame.f_lasti, frame.f_lineno)
    return [node for node in nodes if isinstance(node, ast.Call) and called_name(node) == callee] or nodes


def tested_nodes(frame: FrameType) -> list[ast.AST]:
    """Returns the expression whose truth the frame is asking for, if it is at a jump."""
    return _tested_at(frame.f_code, frame.f_code.co_filename, frame.f_lasti, frame.f_lineno)


@functools.lru_cache(maxsize=4096)
def _nodes_at(code: CodeType, path: str, offset: int, line: int) -> list[ast.AST]:
    first, last, start, end = _position(code, offset)
    operation, *earlier = (name for _, name in itertools.islice(_operations(code, offset), 2))
    if operation == "TO_BOOL" and earlier == ["FOR_ITER"]:  # Python 3.14 makes a loop of `any(... for ...)`
        calls = (node for node in ast.walk(parse_file(path)) if isinstance(node, ast.Call))
        return [call for call in calls if _span(call.func) == (first, start, last, end)]
    kinds = next((kinds for starts, kinds in _NODES.items() if operation.startswith(starts)), ())
    nodes = [node for node in ast.walk(parse_file(path)) if isinstance(node, kinds) and _span(node)[0] <= line]
    ending = [node for node in nodes if _span(node)[2:] == (last, end)]
    # A method's call is said to start at its name.
    exact = [node for node in ending if _span(node)[:2] == (first, start)]
    return exact or ending[-1:] or [node for node in nodes if line <= _span(node)[2]]


@functools.lru_cache(maxsize=4096)
def _tested_at(code: CodeType, path: str, offset: int, line: int) -> list[ast.AST]:
    """A jump tests the expression that ends with the instruction before it."""
    operations = _operations(code, offset)
    if not next(operations)[1].startswith(_TESTS):
        return []
    before = next(at for at, name in operations if name not in ("COPY", "EXTENDED_ARG"))
    _, last, _, end = _position(code, before)
    parents = parents_in(parse_file(path))
    tested = [node for node, parent in parents.items() if is_tested(node, parent) and not _passes_test_on(node)]
    if end is not None:
        return [node for node in tested if _span(node)[2:] == (last, end)]

    def is_on_line(node: ast.AST) -> bool:  # Python 3.10 gives a jump any line of its statement's head
        parent = parents[node]
        if not isinstance(parent, ast.stmt):
            return is_on_line(parent)
        return parent.lineno <= line <= getattr(node, "end_lineno", line)

    return list(filter(is_on_line, tested))


def is_tested(node: ast.AST, parent: ast.AST) -> bool:
    is_operand = isinstance(node, ast.expr) and _passes_test_on(parent)
    return is_operand or node is getattr(parent, "test", None) or node in getattr(parent, "ifs", ())


def _passes_test_on(node: ast.AST) -> bool:
    return isinstance(node, ast.BoolOp) or (isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.Not))


def _operations(code: CodeType, offset: int) -> Iterator[tuple[int, str]]:
    """Yields the instructions backwards from this one."""
    operations = ((at, dis.opname[code.co_code[at]]) for at in range(offset, -1, -2))
    return ((at, name) for at, name in operations if name != "CACHE")


def _position(code: CodeType, offset: int) -> tuple[int | None, ...]:
    positions: Iterable[tuple[int | None, ...]] = getattr(code, "co_positions", list)()
    return next(itertools.islice(positions, offset // 2, None), (None,) * 4)


def _span(node: ast.AST) -> tuple[int, ...]:
    return tuple(getattr(node, name) for name in ("lineno", "col_offset", "end_lineno", "end_col_offset"))
