"""Finds out whether the running code would catch an overflow or a failed assertion."""

import ast
import functools
import re

from shmemdoctor.source import sites
from shmemdoctor.source.syntax import parse_file

_ASSERTION = re.compile(r"\b(AssertionError|Exception|BaseException)\b")
_ENDS_THE_TEST = re.compile(r"raise\b|\w+\.(fail|skip|xfail|skipTest)\(")


def is_expected(error_name: str) -> bool:
    """Whether the user's code, or their library's, is inside a handler that names this error."""
    naming = (frame for frame in sites.frames() if error_name in frame.f_code.co_names)
    own = (frame for frame in naming if not sites.is_machinery(frame.f_code.co_filename))
    return any(f.f_lineno in lines for f in own for lines in _guarded_lines(f.f_code.co_filename, error_name))


@functools.cache
def _guarded_lines(path: str, error_name: str) -> list[range]:
    return [
        _body_of(node)
        for node in ast.walk(parse_file(path))
        if isinstance(node, (ast.Try, ast.With)) and any(error_name in ast.unparse(one) for one in _caught(node))
    ]


def _caught(node: ast.Try | ast.With) -> list[ast.expr]:
    """`with` is for `pytest.raises` and `contextlib.suppress`."""
    if isinstance(node, ast.With):
        return [item.context_expr for item in node.items]
    return [handler.type for handler in node.handlers if handler.type]


def is_caught() -> bool:
    """Whether the project's code would go on by another way if an assertion failed here."""
    own = (frame for frame in sites.frames() if "-packages/" not in frame.f_code.co_filename)
    return any(
        frame.f_lineno in lines
        for frame in own
        if not sites.is_machinery(frame.f_code.co_filename)
        for lines in _forgiving_lines(frame.f_code.co_filename)
    )


@functools.cache
def _forgiving_lines(path: str) -> list[range]:
    return [
        _body_of(node)
        for node in ast.walk(parse_file(path))
        if isinstance(node, (ast.Try, ast.With)) and _forgives(node)
    ]


def _forgives(node: ast.Try | ast.With) -> bool:
    if isinstance(node, ast.With):
        return any(_ASSERTION.search(ast.unparse(one)) for one in _caught(node))
    catching = (one for one in node.handlers if one.type is None or _ASSERTION.search(ast.unparse(one.type)))
    return not all(_ENDS_THE_TEST.match(ast.unparse(handler.body[-1])) for handler in catching)


def _body_of(node: ast.Try | ast.With) -> range:
    return range(node.body[0].lineno, (node.body[-1].end_lineno or 0) + 1)
