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
        if isinstance(node, ast.Try)
        and any(handler.type and "OutOfResources" in ast.unparse(handler.type) for handler in node.handlers)
    ]
