"""Finds out whether the running code would catch an overflow or a failed assertion."""

import ast
import functools
import linecache
import re
import sys
from types import FrameType

from shmemdoctor.source import sites
from shmemdoctor.source.syntax import parse_file

_ASSERTION = re.compile(r"\b(AssertionError|Exception|BaseException)\b")
_ENDS_THE_TEST = re.compile(r"raise\b|\w+\.(fail|skip|xfail|skipTest)\(")


def is_expected(error_name: str) -> bool:
    """Tells whether the user's code, or their library's, is inside a handler that names this error."""
    frame: FrameType | None = sys._getframe()
    while frame:
        for lines in _guarded_lines(frame.f_code.co_filename, error_name):
            if frame.f_lineno in lines:
                return True
        frame = frame.f_back
    return False


def is_caught() -> bool:
    """Tells whether the project's code would go on by another way if an assertion failed here."""
    own = (frame for frame in sites.frames() if "-packages/" not in frame.f_code.co_filename)
    return any(f.f_lineno in lines for f in own for lines in _guarded_lines(f.f_code.co_filename, None))


@functools.cache
def _guarded_lines(path: str, error_name: str | None) -> list[range]:
    if sites.is_machinery(path) or (error_name and not any(error_name in line for line in linecache.getlines(path))):
        return []
    blocks = (node for node in ast.walk(parse_file(path)) if isinstance(node, (ast.Try, ast.With)))
    guards = (node for node in blocks if (error_name in _caught(node) if error_name else _forgives(node)))
    return [range(node.body[0].lineno, (node.body[-1].end_lineno or 0) + 1) for node in guards]


def _caught(node: ast.Try | ast.With) -> str:
    """A `with` can catch too, through `pytest.raises` or `contextlib.suppress`."""
    named = [one.context_expr for one in node.items] if isinstance(node, ast.With) else [h.type for h in node.handlers]
    return " ".join(map(ast.unparse, filter(None, named)))


def _forgives(node: ast.Try | ast.With) -> bool:
    if isinstance(node, ast.With):
        return bool(_ASSERTION.search(_caught(node)))
    catching = (one for one in node.handlers if one.type is None or _ASSERTION.search(ast.unparse(one.type)))
    return not all(_ENDS_THE_TEST.match(ast.unparse(handler.body[-1])) for handler in catching)
