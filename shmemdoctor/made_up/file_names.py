"""Tells which files a call would make, change or remove, as patterns for the ends of their paths."""

import ast
import glob
import inspect
import os

from shmemdoctor.made_up.libraries import (
    MOVES_FILES,
    WRITES_A_TABLE,
    Does,
    identity_of,
    keeps_records,
    known_of,
)
from shmemdoctor.source.syntax import arguments_of, called_name, has_source
from shmemdoctor.source.variables import Objects

ANY_NAME = "*"
_DEEPEST_NAME = 4


def names_changed_by(call: ast.Call, objects: Objects) -> set[str]:
    """A function whose source is read has none of its own, since its calls have them."""
    name, callee = called_name(call), objects.of(call.func)
    if has_source(callee) and not keeps_records(callee):
        return set()
    if name.startswith("save") or WRITES_A_TABLE.fullmatch(name):  # any of the arguments may be the path
        return _with_contents({_name_in(one, objects) for one in arguments_of(call)} - {ANY_NAME} or {ANY_NAME})
    paths: list[ast.expr] = call.args
    if isinstance(call.func, ast.Attribute) and not inspect.ismodule(objects.of(call.func.value)):
        paths = [call.func.value, *paths]
    if name in ("open", "write_text", "write_bytes", "touch"):
        return {_name_in(one, objects) for one in paths[:1]} or {ANY_NAME}
    if name in ("mkdir", "makedirs"):  # it is nearly always there for a file, which has a name of its own
        return {_name_in(one, objects) for one in paths[:1]} - {ANY_NAME}
    return _with_contents({_name_in(one, objects) for one in paths}) if _moves_files(name, callee) else set()


def _with_contents(names: set[str]) -> set[str]:
    return names | {f"{name}/*" for name in names - {ANY_NAME}}


def _moves_files(name: str, callee: object) -> bool:
    """A text has a `replace` too, a list a `remove`, and much else a `copy`."""
    if name in ("replace", "remove", "copy"):
        return Does.TIDY_FILES in known_of(callee) or identity_of(callee)[0].startswith("pathlib")
    return bool(MOVES_FILES.fullmatch(name))


def _name_in(node: ast.AST, objects: Objects) -> str:
    name = os.path.basename(_pattern_of(node, objects, 0).rstrip("/"))
    return name if name.strip("*.") else ANY_NAME


def _pattern_of(node: ast.AST, objects: Objects, depth: int) -> str:
    if isinstance(node, ast.JoinedStr):
        return "".join(_pattern_of(part, objects, depth) for part in node.values)
    if isinstance(node, ast.BinOp) and isinstance(node.op, (ast.Add, ast.Div)):
        left = _pattern_of(node.left, objects, depth) if isinstance(node.op, ast.Add) else "/"
        return left + _pattern_of(node.right, objects, depth)
    if isinstance(node, ast.Call):
        is_joined = node.args and called_name(node) in ("join", "joinpath", "Path", "str")
        return _pattern_of(node.args[-1], objects, depth) if is_joined else ANY_NAME
    assigned = objects.variables.named(node.id, node).values if isinstance(node, ast.Name) else []
    # What a name holds now may be from an earlier turn, so its only assignment comes first.
    if len(assigned) == 1 and assigned[0] and depth < _DEEPEST_NAME:
        return _pattern_of(assigned[0], objects, depth + 1)
    value = objects.of(node)
    return glob.escape(os.fsdecode(value)) if isinstance(value, (str, os.PathLike)) else ANY_NAME
