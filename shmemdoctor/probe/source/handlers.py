"""Whether running code has a handler that names Triton's OutOfResources."""

import ast
import functools
from types import FrameType

from shmemdoctor.probe.source.syntax import parse_file


def handles_out_of_resources(frame: FrameType) -> bool:
    return any(frame.f_lineno in lines for lines in _guarded_lines(frame.f_code.co_filename))


@functools.cache
def _guarded_lines(path: str) -> list[range]:
    return [
        range(node.body[0].lineno, (node.body[-1].end_lineno or 0) + 1)
        for node in ast.walk(parse_file(path))
        if isinstance(node, (ast.Try, ast.With)) and any("OutOfResources" in ast.unparse(one) for one in _caught(node))
    ]


def _caught(node: ast.Try | ast.With) -> list[ast.expr]:
    """`with` is for `pytest.raises` and `contextlib.suppress`."""
    if isinstance(node, ast.With):
        return [item.context_expr for item in node.items]
    return [handler.type for handler in node.handlers if handler.type]
