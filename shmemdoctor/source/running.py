"""Finds the expression that a frame is evaluating."""

import ast
import dis
import functools
import itertools
from collections.abc import Iterable
from types import CodeType, FrameType

from shmemdoctor.source.syntax import called_name, parse_file

# Only these instructions hand their result to the rest of an expression. A jump or a `for` uses it on the spot.
_NODES: dict[tuple[str, ...], tuple[type[ast.AST], ...]] = {
    ("CALL", "PRECALL"): (ast.Call,),
    ("FORMAT_", "CONVERT_VALUE"): (ast.JoinedStr, ast.FormattedValue, ast.BinOp),  # some `%` compile to these too
    ("BINARY_", "INPLACE_"): (ast.BinOp, ast.Subscript, ast.AugAssign),
    ("COMPARE_OP", "CONTAINS_OP"): (ast.Compare,),
    ("LOAD_ATTR", "LOAD_METHOD"): (ast.Attribute,),
    ("UNARY_",): (ast.UnaryOp,),
}


def running_nodes(frame: FrameType, callee: str) -> list[ast.AST]:
    """Python 3.10 knows only the line, and there the calls that are named `callee` are taken, if there are any."""
    nodes = _nodes_at(frame.f_code, frame.f_code.co_filename, frame.f_lasti, frame.f_lineno)
    return [node for node in nodes if isinstance(node, ast.Call) and called_name(node) == callee] or nodes


@functools.lru_cache(maxsize=4096)
def _nodes_at(code: CodeType, path: str, offset: int, line: int) -> list[ast.AST]:
    names = (dis.opname[code.co_code[at]] for at in range(offset, -1, -2))
    operation = next((name for name in names if name != "CACHE"), "")
    kinds = next((kinds for starts, kinds in _NODES.items() if operation.startswith(starts)), ())
    nodes = [node for node in ast.walk(parse_file(path)) if isinstance(node, kinds) and _span(node)[0] <= line]
    positions: Iterable[tuple[int | None, ...]] = getattr(code, "co_positions", list)()
    first, last, start, end = next(itertools.islice(positions, offset // 2, None), (None,) * 4)
    ending = [node for node in nodes if _span(node)[2:] == (last, end)]
    # A method's call is said to start at its name.
    exact = [node for node in ending if _span(node)[:2] == (first, start)]
    return exact or ending[-1:] or [node for node in nodes if line <= _span(node)[2]]


def _span(node: ast.AST) -> tuple[int, ...]:
    return tuple(getattr(node, name) for name in ("lineno", "col_offset", "end_lineno", "end_col_offset"))
