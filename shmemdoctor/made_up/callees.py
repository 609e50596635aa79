"""Tells what a call does with a value that it is given, and whether what is printed can be read back."""

import ast
import collections
import csv
import functools
import gc
import inspect
import io
import logging
import numbers
import pathlib
import sys
from typing import Any, Literal

import numpy as np
import torch

from shmemdoctor.made_up.libraries import (
    CONVERTERS,
    FILLS_A_CONTAINER,
    REARRANGERS,
    Does,
    identity_of,
    keeps_records,
    known_of,
)
from shmemdoctor.source.syntax import UNRESOLVED, attribute_of, called_name, code_of, definition_at, has_source
from shmemdoctor.source.variables import CSV_WRITER, Objects, the_same, variables_in

Effect = Literal["rearranges", "converts", "computes", "files", "collects", "exports", "unknown"]
"""A function that rearranges, converts or computes affects only its result, or a log. One that converts asks a number
for its value, where one that computes or exports takes it unasked."""

_FILES = (io.TextIOWrapper, io.BufferedWriter, io.FileIO)
_OF_A_STREAM = ("__init__", "write", "flush", "close")
_VALUE_METHODS = {name for kind in (str, bytes, list, dict, float, int, np.ndarray) for name in dir(kind)}


def effect_of(call: ast.Call, objects: Objects) -> Effect:
    """Says what the call does with its arguments. That is unknown for any function whose source must be read."""
    callee = objects.of(call.func)
    keywords = {one.arg: one.value for one in call.keywords}
    receiver = call.func.value if isinstance(call.func, ast.Attribute) else None
    if isinstance(receiver, ast.Subscript) and called_name(call) in FILLS_A_CONTAINER:
        return "collects"  # which is harmless only in a container of the function's own
    blocks = list(objects.variables.around(call))
    if any("redirect_std" in ast.unparse(item) for block in blocks for item in getattr(block, "items", ())):
        return "exports"
    is_fatal = isinstance(blocks[0], ast.Raise) and not any(isinstance(block, ast.Try) for block in blocks)
    if is_fatal and not code_of(callee):
        return "converts"
    if "out" in keywords:
        return "exports"
    if callee is UNRESOLVED or "key" in keywords:
        return "unknown"
    if callee is print:
        return _writing(objects.of(keywords["file"]) if "file" in keywords else sys.stdout)
    effect = _of_method(receiver, callee, objects) if receiver else "unknown"
    return _of_function(call, callee, objects) if effect == "unknown" else effect


def _of_method(receiver: ast.expr, callee: Any, objects: Objects) -> Effect:
    owner, name = objects.of(receiver), identity_of(callee)[1].rpartition(".")[2]
    is_output = owner is sys.stdout or owner is sys.stderr  # whose own `write` is left to `is_output_kept`
    if has_source(callee) and not is_output:
        return "unknown"
    if isinstance(owner, str):
        return "converts"
    if name in FILLS_A_CONTAINER and _is_one_of(owner, (list, dict, set, collections.deque)):
        return "collects" if inspect.isroutine(callee) and not code_of(callee) else "unknown"
    if name.startswith("write") and _is_one_of(owner, (CSV_WRITER, csv.DictWriter)):
        return _writing(_stream_of_csv_writer(receiver, objects))
    if name.startswith("write") and _is_one_of(owner, (pathlib.Path,)):
        return "files"
    return _writing(owner) if name in ("write", "writelines") else "unknown"


def _of_function(call: ast.Call, callee: Any, objects: Objects) -> Effect:
    does = known_of(callee)
    if any(callee is one for one in REARRANGERS):
        return "rearranges"
    converter = objects.of(call.args[0]) if callee is map and call.args else callee
    if Does.CONVERT in does or any(converter is one for one in CONVERTERS):
        return "converts"
    if Does.DUMP in does and call.args[1:]:
        return "exports" if _writing(objects.of(call.args[1])) == "unknown" else "files"
    if callee is torch.save and call.args[1:]:
        return _saving(objects.of(call.args[1]))
    module, name = identity_of(callee)
    if module.partition(".")[0] != "numpy":
        is_computed = Does.COMPUTE in does
    elif name.startswith("save"):
        return _saving(objects.of(call.args[0]) if call.args else UNRESOLVED)
    else:
        is_computed = Does.COMPUTE in does or isinstance(callee, np.ufunc) or _is_one_of(callee, (np.generic,))
        is_computed &= len(call.args) <= getattr(callee, "nin", 2)  # the third of `np.maximum` is `out`
    if is_computed:
        return "computes"
    return "exports" if Does.EXPORT in does else "unknown"


def is_plain_operand(node: ast.AST, objects: Objects) -> bool:
    """An object of the user's may keep what its operator is given."""
    value = objects.of(node)
    return value is UNRESOLVED or _is_one_of(value, (numbers.Number, str, list, tuple, np.ndarray, torch.Tensor))


def is_pure_method(call: ast.Call, name: str) -> bool:
    """Tells whether this method of a number, a string, a container or an array hands it to nothing but the result."""
    has_target = any(one.arg in ("out", "key") for one in call.keywords) or (name in dir(np.ndarray) and call.args[1:])
    return name in _VALUE_METHODS and name not in ("tofile", "dump") and not has_target


def _stream_of_csv_writer(node: ast.AST, objects: Objects) -> Any:
    writer = objects.of(node)
    if not isinstance(writer, type):
        held = gc.get_referents(getattr(writer, "writer", writer))  # it has no attribute for its stream's `write`
        return next((one.__self__ for one in held if inspect.isbuiltin(one)), UNRESOLVED)
    makers = objects.variables.named(node.id, node).values if isinstance(node, ast.Name) else [node]
    streams = [one.args[0] if isinstance(one, ast.Call) and one.args else None for one in makers]
    return the_same([objects.of(stream) for stream in streams])


def _writing(stream: Any) -> Effect:
    if stream is sys.stdout or stream is sys.stderr:
        return "unknown" if isinstance(stream, io.StringIO) else "converts"
    return "files" if _is_one_of(stream, _FILES) and "+" not in str(getattr(stream, "mode", "")) else "unknown"


def _saving(destination: Any) -> Effect:
    return "exports" if _is_one_of(destination, (io.BytesIO, io.StringIO)) else "files"


def _is_one_of(value: Any, kinds: tuple[type, ...]) -> bool:
    return issubclass(value if isinstance(value, type) else type(value), kinds)


def is_output_kept() -> bool:
    """Tells whether the program keeps the text that it prints or logs."""
    buffers = (attribute_of(one, "stream") for one in _handlers() if not type(one).__module__.startswith("_pytest"))
    writes = (attribute_of(type(stream), "write") for stream in (sys.stdout, sys.stderr))
    return any(type(one) is io.StringIO for one in buffers) or any(map(_keeps_text, filter(has_source, writes)))


def is_log(path: str) -> bool:
    return any(attribute_of(handler, "baseFilename") == path for handler in _handlers())


def _handlers() -> list[Any]:
    return [reference() for reference in list(vars(logging)["_handlerList"])]


@functools.cache
def _keeps_text(write: Any) -> bool:
    """Tells whether this `write` adds to an attribute that other code reads. One that only buffers a line does not."""
    path = write.__code__.co_filename
    definition = definition_at(path, write.__code__.co_firstlineno)
    if definition is None or keeps_records(write):
        return False
    variables, nodes = variables_in(path), list(ast.walk(definition))
    grown: list[ast.expr] = [node.target for node in nodes if isinstance(node, ast.AugAssign)]
    grown += [node.value for node in nodes if isinstance(node, ast.Attribute) and node.attr in ("append", "extend")]
    loads = (load for node in grown for load in variables.attributes.get(getattr(node, "attr", ""), ()))
    return any(getattr(variables.scope_of(load), "name", "") not in _OF_A_STREAM for load in loads)
