"""Finds the call behind a function that is given to `tilelang.compile`, whose factory has no decorator to hook."""

import ast
import contextvars
import functools
import inspect
import types
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from shmemdoctor.languages.tilelang.factories.calls import Factory, FactoryCall, definition_of, site_of
from shmemdoctor.source import sites
from shmemdoctor.source.syntax import called_name, local_names

_is_remaking = contextvars.ContextVar("is_remaking", default=False)


class _Remade(BaseException):
    """Carries the function out of a factory that would go on to compile it."""


@dataclass(frozen=True)
class _Origin:
    factory: types.FunctionType
    arguments: dict[str, Any]
    definition: ast.FunctionDef
    site: str


def note_definition(original: Any, defined: Any, /, *arguments: Any, **keywords: Any) -> Any:
    """This runs within `T.prim_func`, while the factory's frame still has its arguments."""
    frame = sites.user_frame()
    if frame and (definition := _factory_in(frame.f_code, getattr(defined, "__code__", None))):
        code, known = frame.f_code, frame.f_locals
        cells = tuple(types.CellType(known[name]) if name in known else types.CellType() for name in code.co_freevars)
        factory = types.FunctionType(code, frame.f_globals, closure=cells)
        given = {name: known.get(name) for name in inspect.signature(factory).parameters}
        site = site_of(sites.user_frame_above(frame))
        defined._shmemdoctor_origin = _Origin(factory, given, definition, site)
    return original(defined, *arguments, **keywords)


def call_behind(function: Any, compile_: Callable[[Any], Any], pass_configs: Any) -> FactoryCall | None:
    origin: _Origin | None = getattr(getattr(function, "orig_func", None), "_shmemdoctor_origin", None)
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


def stop_if_remaking(function: Any) -> None:
    if _is_remaking.get():
        raise _Remade(function)


def _remake(factory: types.FunctionType, arguments: dict[str, Any]) -> Any:
    token = _is_remaking.set(True)
    try:
        return factory(**arguments)
    except _Remade as stopped:
        return stopped.args[0]
    finally:
        _is_remaking.reset(token)


@functools.cache
def _factory_in(code: types.CodeType, defined: types.CodeType | None) -> ast.FunctionDef | None:
    """It must return the function that it defines, or any code around a kernel would be run again."""
    if defined not in code.co_consts or defined is None or (definition := definition_of(code)) is None:
        return None
    if definition.args.posonlyargs or definition.args.vararg or definition.args.kwarg:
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
