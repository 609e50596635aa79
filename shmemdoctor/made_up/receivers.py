"""Finds what a call may run, even if no one name holds its receiver, as with a loop, a table or a result."""

import ast
import collections
import inspect
import io
import itertools
import numbers
import os
import pathlib
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch

from shmemdoctor.made_up.libraries import FILLS_A_CONTAINER, Does, identity_of, known_of
from shmemdoctor.source.syntax import UNRESOLVED, arguments_of, attribute_of, has_source
from shmemdoctor.source.variables import Objects, inside_call, is_pythons_class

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


def callees_of(call: ast.Call, objects: Objects) -> list[tuple[Any, Any]]:
    """Returns each function that it may call, after its owner. Both are `PLAIN` for a method of such a value."""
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
            return _distinct(one for pair in self.callees(node) for one in self._results(node, *pair))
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
        return _distinct(one for node in nodes for one in self.of(node))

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
            return _distinct([*given, *filled] if variable.targets else [current])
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
    return _distinct([PLAIN, *itertools.filterfalse(_is_plain, found)])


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
    return _distinct(PLAIN if _is_plain(one) else one for one in found)


def _distinct(values: Iterable[Any]) -> list[Any]:
    return list({id(value): value for value in values}.values())
