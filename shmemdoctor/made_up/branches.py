"""Works out what code would do if a branch led to it: whether it could launch a kernel, and what else it changes."""

import ast
import inspect
import re
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch

from shmemdoctor.made_up.callees import effect_of, identity_of, keeps_records
from shmemdoctor.made_up.receivers import PLAIN, callees_of
from shmemdoctor.source import sites, syntax
from shmemdoctor.source.syntax import UNRESOLVED, called_name, code_of
from shmemdoctor.source.variables import Objects, inside_call

_DEEPEST_CALL = 4
_LIBRARIES = re.compile(
    r"(?!.*(triton|flex|_inductor|_dynamo|_native|extensions))(builtins|_?io|os|posix|posixpath|genericpath|shutil|time"
    r"|pathlib|datetime|copy|json|_?pickle|_?csv|gc|math|numpy|safetensors|shmemdoctor\.probe\.virtual_gpu|torch)(\.|$)"
)
# These run code that they are given, or change what later code does.
_STEERS = re.compile(
    r"(set|del)attr|exec.*|eval|next|map|filter|__\w+|system|popen|fork|chdir|kill|putenv|_?set_.*|use_.*|enable_.*|.*_"
    r"|backward|grad|apply|compile|checkpoint|vmap|forward|train|to|half|float|double|bfloat16|cuda|type|step"
)
_CHANGES_VALUES = re.compile(
    r"(add|sub|mul|div|clamp|clip|zero|nan_to_num|masked_fill|clip_grad_norm|clip_grad_value)_"
)
_KEEPS_LAYOUT = re.compile(r"nan_to_num|clamp|clip|zeros_like|ones_like|where|masked_fill|detach|clone|is\w+|item")
_CHANGES_ITS_OWNER = {"append", "extend", "insert", "add", "update", "pop", "remove", "clear", "sort", "reverse"}
_CHANGES_ITS_OWNER |= {"setdefault", "popitem", "popleft", "appendleft", "discard"}
_VALUES = (torch.Tensor, np.ndarray, np.generic, str, int, float)
_HARMLESS = ("rearranges", "converts", "computes", "files")
_EXITS = ("exit", "_exit", "quit", "abort", "skip", "xfail", "fail", "importorskip")
_HOMES_OF_EXITS = ("sys", "posix", "_sitebuiltins", "_pytest", "unittest", "argparse", "click")


class Consequences:
    """Gathers what some statements do. What is not known to be harmless may launch."""

    def __init__(self, *, is_assumed: bool = False) -> None:
        """With `is_assumed`, the statements are assumed not to run, so any float in a tensor is right as it is."""
        self._is_assumed = is_assumed
        self.may_launch = self.raises = self.files = False
        self.jumps: list[ast.Return | ast.Break | ast.Continue] = []
        self.changed: list[tuple[ast.expr, Objects]] = []
        """These are given another value or are changed in place, each with the function that it is written in."""

    def of(self, nodes: Iterable[ast.AST], objects: Objects, depth: int = 0) -> "Consequences":
        for node in nodes:
            if self.may_launch:
                break
            self._note(node, objects, depth)
            self.of(ast.iter_child_nodes(node), objects, depth)
        return self

    def of_operator(self, function: Any) -> "Consequences":
        if inner := inside_call(function, None, None):
            inner.is_given_values = True
        return self._of_body(inner, 0)

    def _of_function(self, function: Any, call: ast.Call | None, outer: Objects | None, depth: int) -> None:
        inner = inside_call(function, call, outer) if depth < _DEEPEST_CALL else None
        self._of_body(inner, depth)

    def _of_body(self, inner: Objects | None, depth: int) -> "Consequences":
        if inner is None:
            self.may_launch = True
            return self
        return self.of(getattr(inner.function, "body"), inner, depth + 1)  # noqa: B009

    def _note(self, node: ast.AST, objects: Objects, depth: int) -> None:
        if isinstance(node, ast.Call):
            self._call(node, objects, depth)
        elif isinstance(node, (ast.Name, ast.Attribute, ast.Subscript)) and not isinstance(node.ctx, ast.Load):
            self._change(node, objects, depth)
        elif isinstance(node, (ast.Raise, ast.Assert)):
            self.raises = True
        elif isinstance(node, (ast.Return, ast.Break, ast.Continue)):
            self.jumps += [] if depth else [node]
        elif isinstance(node, (ast.Yield, ast.YieldFrom, ast.Await, ast.FunctionDef, ast.ClassDef, ast.alias)):
            self.may_launch = not isinstance(node, ast.alias) or not depth

    def _may_change(self, value: Any) -> bool:
        return _is_marked(value) or (self._is_assumed and isinstance(value, torch.Tensor) and value.is_floating_point())

    def _change(self, target: ast.expr, objects: Objects, depth: int, *, in_place: bool = False) -> None:
        if not in_place and _is_comprehensions(target, objects):
            return
        if isinstance(target, ast.Name) and depth:
            variable = objects.variables.named(target.id, target)
            is_own = not in_place or objects.variables.holds_own_object(variable, throughout=False)
            if variable.home is objects.function and is_own:
                return
        if isinstance(target, ast.Subscript) and depth and isinstance(target.value, ast.Name):
            self._change(target.value, objects, depth, in_place=True)
        elif not _changes_only_values(target, objects, self._may_change):
            self.changed.append((target, objects))

    def _call(self, call: ast.Call, objects: Objects, depth: int) -> None:
        effect = effect_of(call, objects)
        self.files |= effect == "files" or objects.of(call.func) is open or called_name(call).startswith("save")
        # The effect is that of what the name holds now, and a loop may give it others.
        known = identity_of(objects.of(call.func)) if effect in _HARMLESS else None
        for owner, callee in callees_of(call, objects):
            code = code_of(callee)
            is_readable = code and not sites.is_machinery(code.co_filename) and not keeps_records(callee)
            for given in () if is_readable else map(objects.of, (*call.args, *(one.value for one in call.keywords))):
                if code_of(given):  # which the library may call
                    self._of_function(given, None, None, depth)
            if self.may_launch or identity_of(callee) == known:
                continue
            if identity_of(callee) == ("transformers.trainer", "Trainer.log") and not isinstance(owner, type):
                for callback in owner.callback_handler.callbacks:
                    if not keeps_records(callback.on_log):
                        self._of_function(callback.on_log, None, None, depth)
            elif is_readable:
                self._of_function(callee, call, objects, depth)
            else:
                self.may_launch = not self._is_harmless(call, owner, callee, objects, depth)

    def _is_harmless(self, call: ast.Call, owner: Any, callee: Any, objects: Objects, depth: int) -> bool:
        """Judges a function whose source is not read: one of Python's, torch's or a logger's, or compiled code."""
        name, module = called_name(call), identity_of(callee)[0]
        receiver = call.func.value if isinstance(call.func, ast.Attribute) else None
        if callee is UNRESOLVED:
            return False
        if name in _EXITS and module.partition(".")[0] in _HOMES_OF_EXITS:
            self.raises = True
            return True
        if keeps_records(callee) or (isinstance(callee, type) and issubclass(callee, BaseException)):
            return True
        is_routine = callee is PLAIN or inspect.isroutine(callee) or inspect.isclass(callee)
        if not is_routine:
            return False
        if receiver and name in _CHANGES_ITS_OWNER and not inspect.ismodule(owner) and not code_of(callee):
            self._change(receiver, objects, depth, in_place=True)
            return True
        if _CHANGES_VALUES.fullmatch(name) and (not inspect.ismodule(owner) or module.startswith("torch")):
            return not isinstance(owner, torch.Tensor) or self._may_change(owner)
        if owner is PLAIN or isinstance(owner, _VALUES):
            return not re.fullmatch(r"backward|.*_", name)
        if name in ("parameters", "state_dict", "zero_grad") and module.startswith("torch."):
            return True
        if inspect.isbuiltin(callee) and receiver and not inspect.ismodule(owner) and module == "builtins":
            module = type(owner).__module__  # a compiled method has none of its own
        is_steering = _STEERS.fullmatch(name) and not (inspect.isclass(callee) and module == "builtins")
        return bool(_LIBRARIES.match(module) and not is_steering)


def only_scales(node: ast.AST, objects: Objects) -> bool:
    """Tells whether this call, or the statement with this target, changes nothing but gradients or made-up values."""
    if isinstance(node, ast.Call):
        node = getattr(node.func, "value", node) if _CHANGES_VALUES.fullmatch(called_name(node)) else node
    elif not isinstance(objects.variables.parents[node], ast.AugAssign):
        return False
    return "grad" in (syntax.dotted(node) or ())[1:] or _is_marked(objects.of(node) if syntax.dotted(node) else None)


def _is_marked(value: Any) -> bool:
    with torch._C.DisableTorchFunction():
        is_dense = isinstance(value, torch.Tensor) and value.layout == torch.strided
        return is_dense and bool(getattr(value.untyped_storage(), "_virtual_origins", None))


def _is_comprehensions(target: ast.expr, objects: Objects) -> bool:
    parent = objects.variables.parents[target]
    return isinstance(parent, ast.comprehension) or (
        isinstance(parent, ast.Tuple) and _is_comprehensions(parent, objects)
    )


def _changes_only_values(target: ast.expr, objects: Objects, may_change: Callable[[Any], bool]) -> bool:
    """Tells whether it only changes a tensor that is made up anyway, or sets a learning rate."""
    statement = objects.variables.parents[target]
    if not isinstance(statement, (ast.Assign, ast.AugAssign)):
        return False
    calls = [called_name(node) for node in ast.walk(statement.value) if isinstance(node, ast.Call)]
    if isinstance(target, ast.Subscript):
        return getattr(target.slice, "value", None) == "lr" or may_change(objects.of(target.value))
    if not (may_change(objects.of(target)) or "grad" in (syntax.dotted(target) or ())[1:]):
        return False
    parts = list(ast.walk(statement.value))
    is_itself = any(syntax.dotted(node) == syntax.dotted(target) for node in parts)
    keeps_layout = all(map(_KEEPS_LAYOUT.fullmatch, calls)) and not any(isinstance(n, ast.Subscript) for n in parts)
    return isinstance(statement, ast.AugAssign) or (is_itself and keeps_layout)
