"""Remembers how each kernel was made, so that it can be made again with other arguments."""

import ast
import functools
import inspect
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from shmemdoctor.files.fixes import digest_of
from shmemdoctor.hooks.monkeypatches import Monkeypatches
from shmemdoctor.languages.tilelang import internals
from shmemdoctor.model import Setting
from shmemdoctor.source import sites
from shmemdoctor.source.syntax import parse_file

rewriters: list[Callable[["FactoryCall"], "FactoryCall"]] = []
"""Each call of a factory passes through these before it is compiled."""


@dataclass(frozen=True, eq=False)
class FactoryCall:
    """Describes a call of a function that `tilelang.jit` decorates."""

    jit: Any
    arguments: tuple[Any, ...]
    keywords: dict[str, Any]
    site: str

    @property
    def code(self) -> Any:
        return self.jit.func.orig_func.__code__

    @property
    def definition(self) -> Any:
        """Returns the factory's syntax, or None if it has no source."""
        found = (node for node in _functions_in(self.code.co_filename) if node.name == self.code.co_name)
        return min(found, key=lambda node: abs(node.lineno - self.code.co_firstlineno), default=None)

    @property
    def source(self) -> str:
        return digest_of(self.jit.func_source)

    @property
    def file(self) -> str:
        return os.path.basename(str(self.code.co_filename))

    @functools.cached_property
    def values(self) -> Setting:
        bound = self._bound()
        bound.apply_defaults()
        return {name: _plain(value) for name, value in bound.arguments.items()}

    def changed(self, changes: Mapping[str, Any]) -> "FactoryCall":
        names = list(self.jit.signature.parameters)[: len(self.arguments)]
        arguments = tuple(changes.get(name, value) for name, value in zip(names, self.arguments, strict=False))
        keywords = {**self.keywords, **{name: value for name, value in changes.items() if name not in names}}
        return replace(self, arguments=arguments + self.arguments[len(names) :], keywords=keywords)

    def function(self) -> Any:
        return self.jit.get_tir(*self.arguments, **self.keywords)

    def kernel(self) -> Any:
        return self.jit.compile(*self.arguments, **self.keywords)

    def _bound(self) -> inspect.BoundArguments:
        known = {name: value for name, value in self.keywords.items() if name in self.jit.signature.parameters}
        bound: inspect.BoundArguments = self.jit.signature.bind_partial(*self.arguments, **known)
        bound.arguments.update(self.keywords)  # an eager kernel also takes its `T.const` sizes so
        return bound


def call_of(kernel: Any) -> FactoryCall | None:
    call: FactoryCall | None = vars(kernel).get("_shmemdoctor_call")
    return call


@functools.cache
def follow() -> None:
    """This lasts as long as the process."""

    def compile_(original: Any, jit: Any, /, *arguments: Any, **keywords: Any) -> Any:
        if not hasattr(jit.func, "orig_func") or not hasattr(jit.func, "parse_args"):
            return original(jit, *arguments, **keywords)
        call = FactoryCall(jit, arguments, keywords, _site())
        for rewrite in rewriters:
            call = rewrite(call)
        kernel = original(jit, *call.arguments, **call.keywords)
        kernel._shmemdoctor_call = call
        return kernel

    Monkeypatches().wrap(internals.jit_class(), "compile", compile_)


def _site() -> str:
    frame = sites.user_frame()
    return f"{frame.f_code.co_filename}:{frame.f_lineno}" if frame else "unknown:0"


def _functions_in(path: str) -> list[Any]:
    return [node for node in ast.walk(parse_file(path)) if isinstance(node, ast.FunctionDef)]


def _plain(value: Any) -> Any:
    if value is None or type(value) in (int, float, bool, str):
        return value
    if hasattr(value, "shape") and hasattr(value, "dtype"):
        return f"{value.dtype}{list(value.shape)}".removeprefix("torch.")
    return str(value)
