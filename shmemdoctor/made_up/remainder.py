"""Tells whether the code that a process has yet to run can reach a launch, whichever way it goes.

    accuracy = evaluate(model)
    if accuracy > 0.9:
        pandas.DataFrame(history).to_csv(run.folder / "good.csv")

Code can only run what it can get hold of. So no call is worked out here. It is enough that each name in the rest of
every running function holds something inert: data, a library that works on the host, or a function whose own names do.
All that is made from those is inert too. Above, `history` and `run.folder` are, although `run` may hold the model.
"""

import ast
import builtins
import functools
import gc
import inspect
import numbers
import re
import sys
import threading
import types
from collections import ChainMap
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch

from shmemdoctor.made_up.branches import Consequences
from shmemdoctor.made_up.libraries import Does, identity_of, keeps_records, known_of, known_of_frame, look_up
from shmemdoctor.source import sites
from shmemdoctor.source.syntax import (
    UNRESOLVED,
    attribute_of,
    called_name,
    code_of,
    dotted,
    functions_at,
    resolve,
    running_nodes,
    scope_of,
    statements_at,
    tested_nodes,
    text_of,
)
from shmemdoctor.source.variables import Objects, modules_near, objects_in

_DATA = (str, bytes, numbers.Number, type(None), np.generic, torch.dtype, torch.device, torch.Size)
_READY = (str, bytes, list, tuple, dict, set, np.ndarray, torch.Tensor, torch.nn.Module)
_SUSPENDED = (types.GeneratorType, types.CoroutineType, types.AsyncGeneratorType, types.FrameType)
_RUNS_ANYTHING = re.compile(r"backward|grad_fn|read_pickle|sys|os|subprocess|__(?!name__|file__)\w+__|f_\w+")
_UNSAFE_BUILTINS = (exec, eval, globals, locals, __import__, breakpoint)
_LOADS_CODE = re.compile(r"(torch|_?pickle|pandas)\..*(load\w*|Unpickler|read_pickle)")
_DESCRIBES_A_CLASS = re.compile(r"__(annotat\w+|dataclass_\w+|dict|weakref|repr|orig_bases)__|_abc_impl")
_RUNS_AT_THE_END = re.compile(r"\batexit\b|__del__|\bfinalize\(|excepthook|\bsignal\(")
_MOST_OBJECTS = 50_000
Scope = Mapping[str, Any]


def can_launch_later() -> bool:
    """Whatever is not understood can."""
    frames = _frames_of_program()
    if not frames or not _is_alone():
        return True
    inert = _Inert()
    if not all(map(inert.rest_of, frames, [None, *frames])):
        return True
    return any(_RUNS_AT_THE_END.search(text_of(module["__file__"])) for module in modules_near("").values())


def _frames_of_program() -> list[types.FrameType]:
    """Returns the stack from the code that has asked for the value up to the script, unless a runner would go on."""
    stack = list(sites.frames())
    places = [place for place, frame in enumerate(stack) if _is_programs(frame)]
    if not places:
        return []
    script, runners = stack[places[-1]], stack[places[-1] + 1 :]
    is_main = script.f_code.co_name == "<module>" and script.f_globals["__name__"] == "__main__"
    is_run_by_python = not runners or runners[0].f_globals["__name__"] == "runpy"
    return stack[places[0] : places[-1] + 1] if is_main and is_run_by_python else []


def _is_programs(frame: types.FrameType) -> bool:
    return not sites.is_machinery(frame.f_code.co_filename) and Does.STAY_ON_HOST not in known_of_frame(frame)


def _is_alone() -> bool:
    """A logger's thread launches nothing, and nor does a pool's that has no work."""
    running = sys._current_frames()

    def is_harmless(thread: threading.Thread) -> bool:
        frame = running.get(thread.ident or 0)
        is_idle = frame is not None and frame.f_code.co_name == "_worker" and not _is_programs(frame)
        return is_idle or Does.LOG in known_of(getattr(thread, "_target", None) or type(thread))

    others = [thread for thread in threading.enumerate() if thread is not threading.current_thread()]
    return threading.current_thread() is threading.main_thread() and all(map(is_harmless, others))


class _Inert:
    def __init__(self) -> None:
        self._seen: dict[object, Any] = {}
        """These are taken to be inert. If one is not, the whole answer is no."""

    def rest_of(self, frame: types.FrameType, callee: types.FrameType | None) -> bool:
        around = statements_at(frame.f_code.co_filename, frame.f_lineno)
        tested = tested_nodes(frame)
        running = tested or running_nodes(frame, "")
        if not around or frame.f_code.co_flags & (inspect.CO_GENERATOR | inspect.CO_COROUTINE):
            return False
        objects = objects_in(frame, running[0] if running else around[-1])
        scope = ChainMap(dict(frame.f_locals), frame.f_globals, vars(builtins))
        is_done = len(running) == 1 and (tested or _ends_with_callee(running[0], callee, objects))
        is_repeated = is_done and any(hasattr(one, "generators") for one in objects.variables.around(running[0]))
        done = running[0] if is_done and not is_repeated else None
        statements = [one for one in around if objects.variables.scope_of(one) is objects.function]
        if isinstance(objects.function, ast.Lambda):
            return self._code(objects.function, scope, objects)
        rest = _rest(statements, objects)
        return all(self._code(node, scope, objects, None if is_anew else done) for node, is_anew in rest)

    def _code(self, node: ast.AST, scope: Scope, objects: Objects | None, done: ast.AST | None = None) -> bool:
        if node is done:
            return True
        if isinstance(node, (ast.Import, ast.ImportFrom)):
            return all(map(_is_for_the_host, _imported_by(node)))
        if isinstance(node, ast.Attribute) and _RUNS_ANYTHING.fullmatch(node.attr):
            return False
        if isinstance(node, (ast.Name, ast.Attribute)) and isinstance(node.ctx, ast.Load) and (names := dotted(node)):
            return self._named(names, scope)
        if isinstance(node, ast.AugAssign) and not self._named(dotted(node.target) or ("",), scope):
            return False
        if done and isinstance(node, ast.Call) and isinstance(node.func, ast.Call):
            return False  # no name need hold the callee any more, as in `steps.pop()(value)`
        call = node.value if isinstance(node, ast.Expr) and node.value is not done else None
        if objects and isinstance(call, ast.Call) and _only_records(call, scope, objects):
            return True
        return all(self._code(child, scope, objects, done) for child in ast.iter_child_nodes(node))

    def _named(self, names: tuple[str, ...], scope: Scope) -> bool:
        """A name that holds nothing yet can only get something inert."""
        if any(map(_RUNS_ANYTHING.fullmatch, names[1:])):
            return False
        value = scope.get(names[0])
        for name in names[1:]:
            member = attribute_of(value, name)
            if member is UNRESOLVED or isinstance(value, torch.Tensor):
                break
            value = member
        return self._value(value)

    def _value(self, value: Any) -> bool:
        kind = type(value)
        if kind in (torch.Tensor, torch.nn.Parameter) or (issubclass(kind, _DATA) and not _is_the_programs(kind)):
            return True
        if id(value) in self._seen:
            return True
        self._seen[id(value)] = value
        if len(self._seen) > _MOST_OBJECTS or issubclass(kind, (*_SUSPENDED, torch.nn.Module)):
            return False
        if inspect.ismodule(value):
            return _is_for_the_host(value.__name__) and not _is_projects(value)
        if inspect.isroutine(value) or isinstance(value, (type, np.ufunc)):
            return self._callable(value)
        if Does.HOLD_DATA in known_of(kind) or value is sys.stdout or value is sys.stderr:
            return True
        if kind.__module__.partition(".")[0] == "torch":  # such as an operator, whose code is kept out of sight
            return False
        return self._value(kind) and all(map(self._value, gc.get_referents(value)))

    def _callable(self, callee: Any) -> bool:
        does, owner, code = known_of(callee), getattr(callee, "__self__", None), code_of(callee)
        if any(callee is one for one in _UNSAFE_BUILTINS):
            return False
        if keeps_records(callee) or Does.GIVE_TENSORS in does:
            return True
        is_harmless = Does.NO_HARM in does and Does.STEER not in does
        if is_harmless or does & (Does.STAY_ON_HOST | Does.ASSERT | Does.EXIT):
            may_give_code = _LOADS_CODE.fullmatch(".".join(identity_of(callee)))
            return not may_give_code and (inspect.ismodule(owner) or self._value(owner))
        if isinstance(callee, type):
            members = (one for name, one in vars(callee).items() if not _DESCRIBES_A_CLASS.fullmatch(name))
            factories = (field.default_factory for field in vars(callee).get("__dataclass_fields__", {}).values())
            return _is_the_programs(callee) and all(map(self._value, (*callee.__bases__, *members, *factories)))
        if code is None:
            return isinstance(callee, (staticmethod, classmethod)) and self._value(callee.__func__)
        return self._function(callee, owner)

    def _function(self, function: Any, owner: Any) -> bool:
        """Its arguments are inert, but for the object that it is bound to."""
        code = function.__code__
        key = getattr(function, "__func__", function), id(owner)
        is_generated = code.co_filename == "<string>" and function.__name__.startswith("__")  # as for a dataclass
        if key in self._seen or is_generated:
            return True
        self._seen[key] = function
        sources = functions_at(code.co_filename, code.co_firstlineno)
        if not sources or ("super" in code.co_names and not self._value(owner)):
            return False
        own = dict.fromkeys((*code.co_varnames, *code.co_cellvars)) | dict.fromkeys(code.co_varnames[:1], owner)
        scope = ChainMap(own, dict(scope_of(function)))
        defaults = (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values())
        parts = (part for node in sources for part in (node.body if isinstance(node.body, list) else [node.body]))
        return all(map(self._value, defaults)) and all(self._code(part, scope, None) for part in parts)


def _only_records(call: ast.Call, scope: Scope, objects: Objects) -> bool:
    """A statement may hand a model to what saves or prints it, since nothing of it is kept."""
    found = Consequences().of([call], objects)
    given = (resolve(names, scope) for names in map(dotted, ast.walk(call)) if names)
    is_lazy = any(isinstance(one, Iterable) and not isinstance(one, _READY) for one in given)  # its items may launch
    has_hidden_call = any(_is_computed(node, scope) for node in ast.walk(call))
    return not (found.may_launch or found.changed or is_lazy or has_hidden_call)


def _is_computed(node: ast.AST, scope: Scope) -> bool:
    """Tells whether this is a property or an item that the program's own code works out."""
    if not isinstance(node, (ast.Attribute, ast.Subscript)) or not (names := dotted(node.value)):
        return False
    kind = type(resolve(names, scope))
    if isinstance(node, ast.Subscript):
        return _is_the_programs(kind)
    return _is_the_programs(kind) and isinstance(getattr(kind, node.attr, None), (property, functools.cached_property))


def _rest(statements: list[ast.stmt], objects: Objects) -> Iterator[tuple[ast.AST, bool]]:
    """Yields the code that may run after a line, given the statements around it, and whether it may start anew."""
    for statement, inner in zip(statements, [*statements[1:], None], strict=True):
        if isinstance(statement, (ast.For, ast.While)) or inner is None:
            yield statement, isinstance(statement, (ast.For, ast.While))
        elif isinstance(statement, ast.Try):
            yield from ((part, True) for part in (*statement.handlers, *statement.orelse, *statement.finalbody))
        elif isinstance(statement, ast.With):
            yield from ((item, True) for item in statement.items)
        elif not isinstance(statement, ast.If) or statement.test.end_lineno == inner.lineno:
            yield statement, False
        yield from ((later, True) for later in objects.variables.following(statement))


def _ends_with_callee(node: ast.AST, callee: types.FrameType | None, objects: Objects) -> bool:
    """Tells whether nothing is left of the expression once the callee returns, unlike in `list(map(launch, sizes))`."""
    if not isinstance(node, ast.Call):
        return callee is None and isinstance(node, ast.Compare) and len(node.ops) == 1
    target = objects.of(node.func)
    if callee:
        return code_of(target) is callee.f_code
    if any(target is one for one in (int, float, bool)) or Does.ASSERT in known_of(target):
        return True
    return called_name(node) in ("item", "tolist", "numpy", "allclose", "equal", "assert_close")


def _imported_by(statement: ast.Import | ast.ImportFrom) -> list[str]:
    if isinstance(statement, ast.Import):
        return [alias.name for alias in statement.names]
    return ["" if statement.level else statement.module or ""]


def _is_for_the_host(module: str) -> bool:
    return Does.STAY_ON_HOST in look_up(module, "")


def _is_projects(module: types.ModuleType) -> bool:
    return module.__name__ in modules_near("")


def _is_the_programs(kind: type) -> bool:
    """Tells whether the program or one of its libraries has defined the class."""
    path = getattr(sys.modules.get(kind.__module__), "__file__", None)
    return isinstance(path, str) and not sites.is_machinery(path) and Does.STAY_ON_HOST not in known_of(kind)
