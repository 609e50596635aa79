"""Remembers which call of a factory made each kernel, so that it can be made again with other arguments.

A factory is a function that returns a kernel. One under `tilelang.jit` is hooked there. One whose function is given to
`tilelang.compile` has no decorator, and is rebuilt from its frame as it defines that function.
"""

import ast
import functools
import inspect
import os
import sys
import threading
import types
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from types import CodeType, FrameType
from typing import Any

from shmemdoctor.languages.common import assigned
from shmemdoctor.languages.tilelang import internals
from shmemdoctor.model import Setting
from shmemdoctor.source import sites
from shmemdoctor.source.syntax import called_name, definition_at, local_names
from shmemdoctor.store.fixes import digest_of
from shmemdoctor.system.monkeypatches import Monkeypatches

rewriters: "list[Callable[[FactoryCall], FactoryCall]]" = []
"""Each call of a factory passes through these before it is compiled."""


@dataclass(frozen=True, eq=False)
class Factory:
    code: CodeType
    text: str
    signature: inspect.Signature
    function: Callable[..., Any]
    """Takes the factory's arguments, and returns TileLang's function."""
    kernel: Callable[..., Any]
    """Also compiles that function, with the author's options."""
    pass_configs: dict[str, Any] | None


@dataclass(frozen=True, eq=False)
class FactoryCall:
    factory: Factory
    arguments: tuple[Any, ...]
    keywords: dict[str, Any]
    site: str

    @property
    def code(self) -> CodeType:
        return self.factory.code

    @property
    def source(self) -> str:
        return digest_of(self.factory.text)

    @property
    def file(self) -> str:
        return os.path.basename(self.code.co_filename)

    @functools.cached_property
    def values(self) -> Setting:
        signature = self.factory.signature
        known = {name: value for name, value in self.keywords.items() if name in signature.parameters}
        bound = signature.bind_partial(*self.arguments, **known)
        bound.arguments.update(self.keywords)  # an eager kernel also takes its `T.const` sizes so
        bound.apply_defaults()
        return {name: _plain(value) for name, value in bound.arguments.items()}

    @functools.cached_property
    def identity(self) -> str:
        """Digests the function, which also has the sizes from around the factory. It is empty if the call fails."""
        try:
            return digest_of(self.function().script(show_meta=True))
        except Exception:  # raised by the user's own code
            return ""

    def changed(self, changes: Mapping[str, Any]) -> "FactoryCall":
        names = list(self.factory.signature.parameters)[: len(self.arguments)]
        arguments = tuple(changes.get(name, value) for name, value in zip(names, self.arguments, strict=False))
        keywords = {**self.keywords, **{name: value for name, value in changes.items() if name not in names}}
        return replace(self, arguments=arguments + self.arguments[len(names) :], keywords=keywords)

    def function(self) -> Any:
        return self.factory.function(*self.arguments, **self.keywords)

    def kernel(self) -> Any:
        return self.factory.kernel(*self.arguments, **self.keywords)


def definition_of(code: CodeType) -> ast.FunctionDef | None:
    """Returns None for a function with no source."""
    found = definition_at(code.co_filename, code.co_firstlineno)
    return found if isinstance(found, ast.FunctionDef) and found.name == code.co_name else None


def _site_of(frame: FrameType | None) -> str:
    return f"{frame.f_code.co_filename}:{frame.f_lineno}" if frame else "unknown:0"


def _plain(value: Any) -> Any:
    if value is None or type(value) in (int, float, bool, str):
        return value
    if hasattr(value, "shape") and hasattr(value, "dtype"):
        return f"{value.dtype}{list(value.shape)}".removeprefix("torch.")
    return str(value)


class _FactoryState(threading.local):
    is_remaking = False
    decorated: FactoryCall | None = None
    """This call of a factory under `tilelang.jit` is being compiled."""


_thread = _FactoryState()


class _Remade(BaseException):
    """Carries the function out of a factory that would go on to compile it."""


@dataclass(frozen=True)
class _FactoryFrame:
    factory: types.FunctionType
    arguments: dict[str, Any]
    definition: ast.FunctionDef
    site: str


def _note_definition(original: Any, defined: Any, /, *arguments: Any, **keywords: Any) -> Any:
    """Notes the factory of a function. This runs within `T.prim_func`, while its frame still has the arguments."""
    frame = sites.user_frame()
    definition = _factory_in(frame.f_code, getattr(defined, "__code__", None)) if frame else None
    if frame and definition:
        code, known = frame.f_code, frame.f_locals
        cells = tuple(types.CellType(known[name]) if name in known else types.CellType() for name in code.co_freevars)
        factory = types.FunctionType(code, frame.f_globals, closure=cells)
        given = {name: known.get(name) for name in inspect.signature(factory).parameters}
        site = _site_of(sites.user_frame_above(frame))
        defined._shmemdoctor_origin = _FactoryFrame(factory, given, definition, site)
    return original(defined, *arguments, **keywords)


def _call_behind(function: Any, compile_: Callable[[Any], Any], pass_configs: Any) -> FactoryCall | None:
    origin: _FactoryFrame | None = getattr(getattr(function, "orig_func", None), "_shmemdoctor_origin", None)
    if origin is None:
        return None

    @functools.cache
    def is_repeatable() -> bool:
        return bool(_remake(origin.factory, origin.arguments).script(show_meta=True) == function.script(show_meta=True))

    def remade(**arguments: Any) -> Any:
        if any(arguments[name] is not origin.arguments[name] for name in tied_arguments(origin.definition)):
            raise ValueError("the factory works out an argument from this one")
        if not is_repeatable():
            raise ValueError("the factory gives another kernel when it is called again")
        return _remake(origin.factory, arguments)

    code, signature = origin.factory.__code__, inspect.signature(origin.factory)
    factory = Factory(
        code, inspect.getsource(code), signature, remade, lambda **given: compile_(remade(**given)), pass_configs
    )
    return FactoryCall(factory, (), origin.arguments, origin.site)


def _remake(factory: types.FunctionType, arguments: dict[str, Any]) -> Any:
    try:
        with assigned(_thread, is_remaking=True):
            return factory(**arguments)
    except _Remade as stopped:
        return stopped.args[0]


@functools.cache
def _factory_in(code: types.CodeType, defined: types.CodeType | None) -> ast.FunctionDef | None:
    """A factory must return the function that it defines, or any code around a kernel would be run again."""
    if defined is None or defined not in code.co_consts:
        return None
    definition = definition_of(code)
    if definition is None or definition.args.posonlyargs or definition.args.vararg or definition.args.kwarg:
        return None
    returned = (one.value for one in ast.walk(definition) if isinstance(one, ast.Return))
    return definition if any(_gives(one, defined.co_name) for one in returned) else None


def tied_arguments(definition: ast.FunctionDef) -> set[str]:
    """Returns the arguments that the factory assigns to, and those from which it works them out.

    Only the assigned values are seen, so after a change they would differ from what the user's own call gives.
    """
    arguments = {one.arg for one in (*definition.args.args, *definition.args.kwonlyargs)}
    statements = [one for one in definition.body if not isinstance(one, ast.FunctionDef)]
    tied: set[str] = set()
    for statement in reversed(statements):
        if local_names(statement) & (arguments | tied):
            tied |= {one.id for one in ast.walk(statement) if isinstance(one, ast.Name)}
    return tied & arguments


def _gives(returned: ast.expr | None, name: str) -> bool:
    if isinstance(returned, ast.Call) and called_name(returned) == "compile" and returned.args:
        returned = returned.args[0]
    return isinstance(returned, ast.Name) and returned.id == name


def call_of(kernel: Any) -> FactoryCall | None:
    """Returns the call that made a kernel, or that raised an error instead."""
    call: FactoryCall | None = vars(kernel).get("_shmemdoctor_call")
    return call


def forget_call(kernel: Any) -> None:
    del kernel._shmemdoctor_call


@functools.cache
def follow() -> None:
    """Hooks the ways to compile a kernel, for as long as the process lasts."""
    patches = Monkeypatches()
    patches.wrap(internals.jit_class(), "compile", _compile_decorated)
    patches.wrap(sys.modules[internals.BUILDER], "mutate", _note_definition)
    patches.wrap(sys.modules["tilelang.jit"], "cached", _compile_function)


def _compile_decorated(original: Any, jit: Any, /, *arguments: Any, **keywords: Any) -> Any:
    if not hasattr(jit.func, "orig_func") or not hasattr(jit.func, "parse_args"):
        return original(jit, *arguments, **keywords)
    code, options = jit.func.orig_func.__code__, jit.pass_configs
    factory = Factory(code, jit.func_source, jit.signature, jit.get_tir, jit.compile, options)
    call = _rewritten(FactoryCall(factory, arguments, keywords, _site_of(sites.user_frame())))
    with assigned(_thread, decorated=call):
        return _built_for(call, lambda: original(jit, *call.arguments, **call.keywords))


def _compile_function(original: Any, /, func: Any, **options: Any) -> Any:
    """`tilelang.compile` ends here, with a function that is already made."""
    if _thread.is_remaking:
        raise _Remade(func)
    if _thread.decorated:  # the healer meets the error before `tilelang.jit` does
        return _built_for(_thread.decorated, lambda: original(func, **options))
    compile_ = functools.partial(_compile_function, original, **options)
    written = _call_behind(func, compile_, options.get("pass_configs"))
    if written is None:
        return original(func, **options)
    call = _rewritten(written)
    return _built_for(call, lambda: original(func if call is written else call.function(), **options))


def _built_for(call: FactoryCall, build: Callable[[], Any]) -> Any:
    """Builds a kernel, and marks it or its error for `call_of`."""
    try:
        kernel = build()
    except Exception as error:
        vars(error)["_shmemdoctor_call"] = call
        raise
    kernel._shmemdoctor_call = call
    return kernel


def _rewritten(call: FactoryCall) -> FactoryCall:
    for rewrite in rewriters:
        call = rewrite(call)
    return call
