"""Tells what a call may run, what it does with a value that it is given, and whether what it prints is kept."""

import ast
import collections
import csv
import functools
import gc
import inspect
import io
import itertools
import logging
import numbers
import os
import pathlib
import re
import sys
from collections.abc import Iterable, Iterator
from typing import Any, Literal

import numpy as np
import torch

from shmemdoctor.made_up.libraries import (
    CONVERTERS,
    FILLS_A_CONTAINER,
    REARRANGERS,
    WRITES_A_TABLE,
    Does,
    identity_of,
    keeps_records,
    known_of,
)
from shmemdoctor.source import sites
from shmemdoctor.source.syntax import (
    UNRESOLVED,
    arguments_of,
    attribute_of,
    called_name,
    calls_in,
    code_of,
    definition_at,
    dotted,
    functions_at,
    has_source,
    resolve,
    scope_of,
)
from shmemdoctor.source.variables import CSV_WRITER, Objects, inside_call, is_pythons_class, the_same, variables_in
from shmemdoctor.tensors.marks import distinct

Effect = Literal["rearranges", "converts", "computes", "files", "collects", "exports", "unknown"]
"""A function that rearranges, converts or computes affects only its result, or a log. One that converts asks a number
for its value, where one that computes or exports takes it unasked."""

_FILES = (io.TextIOWrapper, io.BufferedWriter, io.FileIO)
_OF_A_STREAM = ("__init__", "write", "flush", "close")
_VALUE_METHODS = {name for kind in (str, bytes, list, dict, float, int, np.ndarray) for name in dir(kind)}
_OF_A_READER = ("read", "readline", "readlines", "close")
_HANDS_A_TABLE_ON = re.compile("apply|map|pipe|agg|transform|assign|eval|query|combine|to_(?!dict|numpy|records)")
_DESTINATION = re.compile("fp|file|stream|path|path_or_buf|buf|excel_writer")
DEEPEST_CALL = 4
PLAIN = object()
"""This stands for a tensor, a number, a text, a path or a file, or for a container that the code makes."""

_VALUES = (torch.Tensor, np.ndarray, np.generic, str, bytes, numbers.Number, torch.Size, torch.dtype, range, type(None))
_SEQUENCES = (list, tuple, set, frozenset, collections.deque, torch.nn.Sequential, torch.nn.ModuleList)
_TABLES = (dict, collections.UserDict, torch.nn.ModuleDict)
_PLAIN_KINDS = (torch.Tensor, np.ndarray, str, float, list, dict, set, pathlib.Path, io.TextIOWrapper)
_PLAIN_ATTRIBUTES = {name for kind in _PLAIN_KINDS for name in dir(kind)}
_OPERATIONS = (ast.BinOp, ast.UnaryOp, ast.Tuple, ast.List, ast.Set, ast.Dict, ast.Starred)
_MOST_STEPS = 500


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
    if name in ("index", "count") and type(owner) in (list, tuple):
        return "computes"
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
    if Does.DUMP in does and (streams := [*call.args[1:], *_destinations(call)]):
        return "exports" if _writing(objects.of(streams[0])) == "unknown" else "files"
    if callee is csv.DictWriter and call.args:  # it is given the names of the columns
        return _writing(objects.of(call.args[0]))
    if callee is torch.save and call.args[1:]:
        return _saving(objects.of(call.args[1]))
    module, name = identity_of(callee)
    if module.startswith("pandas.") and WRITES_A_TABLE.fullmatch(called_name(call)):
        return effect_of_own_method(call, objects)
    if module.startswith("transformers.trainer") and Does.RECORD in does:
        return "files"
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


def effect_of_own_method(call: ast.Call, objects: Objects) -> Effect:
    """Says what a method does with the made-up value that it belongs to, which may be a table or an open file."""
    name = called_name(call)
    if WRITES_A_TABLE.fullmatch(name):
        places = [*call.args, *_destinations(call)]
        return _saving(objects.of(places[0])) if places else "computes"
    if name in _VALUE_METHODS:
        return "computes" if is_pure_method(call, name) else "exports"
    is_of_a_table = hasattr(getattr(sys.modules.get("pandas"), "DataFrame", None), name)
    return "computes" if name in _OF_A_READER or (is_of_a_table and not _HANDS_A_TABLE_ON.match(name)) else "exports"


def _destinations(call: ast.Call) -> list[ast.expr]:
    return [one.value for one in call.keywords if _DESTINATION.fullmatch(one.arg or "")]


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


def callees_of(call: ast.Call, objects: Objects) -> list[tuple[Any, Any]]:
    """Returns each function that the call may run, after its owner, even if that comes from a loop or a table.

    Both are `PLAIN` for a method of such a value.
    """
    return _Search(objects, 0, itertools.count()).callees(call) or [(UNRESOLVED, UNRESOLVED)]


class _Search:
    """A container that the code makes stands for its items too, so the answer may hold too many objects."""

    def __init__(self, objects: Objects, depth: int, steps: Iterator[int]) -> None:
        self._objects, self._variables, self._depth = objects, objects.variables, depth
        self._steps = steps
        self._open: set[object] = set()

    def callees(self, call: ast.Call) -> list[tuple[Any, Any]]:
        if isinstance(call.func, ast.Attribute):
            return self._members(call.func.value, call.func.attr)
        return [(UNRESOLVED, UNRESOLVED if one is PLAIN else one) for one in self.of(call.func)]

    def of(self, node: ast.AST) -> list[Any]:
        if next(self._steps) > _MOST_STEPS:
            return [UNRESOLVED]
        if isinstance(node, ast.Name):
            return self._named(node)
        if isinstance(node, ast.Attribute):
            return [member for _, member in self._members(node.value, node.attr)]
        if isinstance(node, ast.Subscript):
            key = node.slice.value if isinstance(node.slice, ast.Constant) else UNRESOLVED
            return _items(self.of(node.value), key)
        if isinstance(node, ast.Call):
            made = self._objects.of(node)
            if made is not UNRESOLVED and identity_of(made)[0] != "builtins":
                return [made]
            return distinct(one for pair in self.callees(node) for one in self._results(node, *pair))
        if isinstance(node, (ast.IfExp, ast.BoolOp)):
            return self._all(node.values if isinstance(node, ast.BoolOp) else [node.body, node.orelse])
        if isinstance(node, (ast.ListComp, ast.SetComp, ast.GeneratorExp, ast.DictComp)):
            return _gathered(self._all([node.key, node.value] if isinstance(node, ast.DictComp) else [node.elt]))
        if isinstance(node, _OPERATIONS):
            return _gathered(self._all(one for one in ast.iter_child_nodes(node) if isinstance(one, ast.expr)))
        if isinstance(node, (ast.NamedExpr, ast.keyword)):
            return self.of(node.value)
        return [PLAIN if isinstance(node, (ast.Constant, ast.JoinedStr, ast.Compare)) else UNRESOLVED]

    def _all(self, nodes: Iterable[ast.AST]) -> list[Any]:
        return distinct(one for node in nodes for one in self.of(node))

    def _members(self, node: ast.AST, attribute: str) -> list[tuple[Any, Any]]:
        """An owner that lacks the attribute is not the one, as in `model.module if is_wrapped else model`."""
        found = []
        for owner in self.of(node):
            if owner is None:  # it is a gradient by then, or else a logger that is switched off and is not called
                found.append((PLAIN, PLAIN))
            elif owner is PLAIN:
                found += [(PLAIN, PLAIN)] if attribute in _PLAIN_ATTRIBUTES else []
            elif owner is UNRESOLVED:
                found.append((owner, UNRESOLVED))
            else:
                member = attribute_of(owner, attribute)
                found += [(owner, member)] if member is not UNRESOLVED or isinstance(owner, type) else []
        return found

    def _named(self, node: ast.Name) -> list[Any]:
        variable = self._variables.named(node.id, node)
        if variable in self._open:
            return []
        self._open.add(variable)
        try:
            if loop := self._loop_that_binds(node):  # what the name holds now is left from an earlier loop
                return _items(self.of(loop.iter))
            current = self._objects.of(node)
            if current is not UNRESOLVED and not is_pythons_class(current):
                return [current, *(one for target in self._rebinding(node) for one in self._given_to(target))]
            given = [one for target in variable.targets for one in self._given_to(target)]
            filled = self._all(one for load in variable.loads for one in self._put_into(load))
            return distinct([*given, *filled] if variable.targets else [current])
        finally:
            self._open.remove(variable)

    def _rebinding(self, name: ast.Name) -> list[ast.AST]:
        """Returns where the branch itself may give the name another object before this use."""
        branch = next((block for block in self._variables.around(name) if isinstance(block, ast.If)), None)
        targets = (one for one in self._variables.named(name.id, name).targets if isinstance(one, ast.Name))
        return [one for one in targets if branch in self._variables.around(one)] if branch else []

    def _loop_that_binds(self, name: ast.Name) -> ast.For | ast.comprehension | None:
        around = [name, *self._variables.around(name)]
        loops = (loop for block in around for loop in getattr(block, "generators", [block]))
        for loop in (loop for loop in loops if isinstance(loop, (ast.For, ast.comprehension))):
            is_bound = any(getattr(one, "id", None) == name.id for one in ast.walk(loop.target))
            if is_bound and loop.iter not in around:
                return loop
        return None

    def _given_to(self, target: ast.AST) -> list[Any]:
        parent = self._variables.parents[target]
        if isinstance(target, ast.arg):
            return self._parameter(target)
        if isinstance(parent, (ast.Tuple, ast.List, ast.Starred)):
            return _items(self._given_to(parent))
        if isinstance(parent, (ast.For, ast.comprehension)):
            return _items(self.of(parent.iter))
        if isinstance(parent, (ast.Assign, ast.AnnAssign, ast.AugAssign, ast.NamedExpr)):
            return self.of(parent.value) if parent.value else []
        return self.of(parent.context_expr) if isinstance(parent, ast.withitem) else [UNRESOLVED]

    def _parameter(self, parameter: ast.arg) -> list[Any]:
        if self._variables.scope_of(parameter) is not self._objects.function:
            return [UNRESOLVED]
        given = self._objects.given(parameter.arg)
        found = [one for node, outer in given for one in _Search(outer, self._depth, self._steps).of(node)]
        return found or [PLAIN if self._objects.is_given_values else UNRESOLVED]

    def _put_into(self, load: ast.Name) -> list[ast.expr]:
        part = self._variables.parents[load]
        whole = self._variables.parents[part]
        if isinstance(whole, ast.Call) and getattr(part, "attr", "") in FILLS_A_CONTAINER:
            return arguments_of(whole)
        return [whole.value] if isinstance(whole, ast.Assign) and part in whole.targets else []

    def _results(self, call: ast.Call, owner: Any, callee: Any) -> list[Any]:
        """Returns what the call may give."""
        does = known_of(callee)
        if callee is getattr and call.args[1:] and isinstance(call.args[1], ast.Constant):
            members = self._members(call.args[0], str(call.args[1].value))
            return [*(member for _, member in members), *self._all(call.args[2:])]
        if callee is UNRESOLVED or callee is getattr:
            return [UNRESOLVED]
        if Does.UNWRAP_MODEL in does:
            models = self._all(arguments_of(call)[:1])
            return [*models, *(one.module for one in models if attribute_of(one, "module") is not UNRESOLVED)]
        if Does.GIVE_TENSORS in does:
            return [PLAIN]
        if Does.GIVE_MODULES in does and isinstance(owner, torch.nn.Module):
            return [PLAIN, *torch.nn.Module.modules(owner)]
        if has_source(callee):
            return self._returned(call, callee)
        if isinstance(callee, type) and callee.__module__ != "builtins":
            return [callee]
        if callee is not PLAIN and not (inspect.isroutine(callee) or isinstance(callee, (type, np.ufunc))):
            return [UNRESOLVED]
        # Python and torch return a plain value, or something that they were given.
        if callee is PLAIN and isinstance(call.func, ast.Attribute):
            receivers = self.of(call.func.value)
        else:
            receivers = [] if owner is UNRESOLVED or inspect.ismodule(owner) else [owner]
        return _gathered([*receivers, *self._all(arguments_of(call))])

    def _returned(self, call: ast.Call, callee: Any) -> list[Any]:
        inner = inside_call(callee, call, self._objects) if self._depth < DEEPEST_CALL else None
        if inner is None:
            return [UNRESOLVED]
        results = (node for node in ast.walk(inner.function) if isinstance(node, (ast.Return, ast.Yield)))
        return [PLAIN, *_Search(inner, self._depth + 1, self._steps)._all(node.value for node in results if node.value)]


def _contents(value: Any) -> list[Any]:
    if isinstance(value, _TABLES):
        return [*value.keys(), *value.values()]
    return list(value) if isinstance(value, _SEQUENCES) else []


def _is_plain(value: Any) -> bool:
    return value is PLAIN or isinstance(value, (*_VALUES, os.PathLike, torch.device))


def _gathered(values: Iterable[Any]) -> list[Any]:
    """Returns what stands for a container of these, or of their items."""
    found = (one for value in values for one in (value, *_contents(value)))
    return distinct([PLAIN, *itertools.filterfalse(_is_plain, found)])


def _items(containers: list[Any], key: Any = UNRESOLVED) -> list[Any]:
    found = []
    for container in containers:
        if isinstance(container, _TABLES) and key in container:
            found.append(container[key])
        elif isinstance(container, (*_TABLES, *_SEQUENCES)):
            found += [PLAIN, *_contents(container)]
        elif _is_plain(container) or container is UNRESOLVED:
            found.append(container)
        else:  # it stood for a container of its kind, unless it has items of its own
            kind = container if isinstance(container, type) else type(container)
            found.append(UNRESOLVED if hasattr(kind, "__getitem__") or hasattr(kind, "__iter__") else container)
    return distinct(PLAIN if _is_plain(one) else one for one in found)


def runs_kernels(function: Any, depth: int = 0) -> bool:
    """Tells whether the project's code is seen to call a kernel or a model, here or in a function that it calls."""
    function = function.func if isinstance(function, functools.partial) else function
    function = function if code_of(function) else attribute_of(function, "__call__")
    code = code_of(function)
    if code is None or depth >= DEEPEST_CALL or not sites.is_projects(code.co_filename):
        return False
    own = {code.co_varnames[0]: function.__self__} if inspect.ismethod(function) else {}
    scope = collections.ChainMap(own, dict(scope_of(function)))
    for call in calls_in(*functions_at(code.co_filename, code.co_firstlineno)):
        subscripted = call.func.value if isinstance(call.func, ast.Subscript) else None
        names = dotted(subscripted or call.func)
        callee = resolve(names, scope) if names else None
        is_kernel = subscripted is not None and hasattr(callee, "run")
        if is_kernel or _is_of_a_model(callee) or runs_kernels(callee, depth + 1):
            return True
    return False


def _is_of_a_model(callee: Any) -> bool:
    """A module without weights may be a metric or a loss."""
    owner = callee.__self__ if inspect.ismethod(callee) else callee
    return isinstance(owner, torch.nn.Module) and next(owner.parameters(), None) is not None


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
