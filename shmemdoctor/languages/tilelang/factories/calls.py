"""Describes a factory, which is a function that makes a kernel, and one call of it."""

import ast
import functools
import inspect
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from types import CodeType, FrameType
from typing import Any

from shmemdoctor.files.fixes import digest_of
from shmemdoctor.model import Setting
from shmemdoctor.source.syntax import definition_at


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
        bound = self._bound()
        bound.apply_defaults()
        return {name: _plain(value) for name, value in bound.arguments.items()}

    @functools.cached_property
    def identity(self) -> str:
        """It is empty if the call fails. The arguments would miss the sizes that come from around the factory."""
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

    def _bound(self) -> inspect.BoundArguments:
        signature = self.factory.signature
        known = {name: value for name, value in self.keywords.items() if name in signature.parameters}
        bound = signature.bind_partial(*self.arguments, **known)
        bound.arguments.update(self.keywords)  # an eager kernel also takes its `T.const` sizes so
        return bound


def definition_of(code: CodeType) -> ast.FunctionDef | None:
    """Returns None for a function with no source."""
    found = definition_at(code.co_filename, code.co_firstlineno)
    return found if isinstance(found, ast.FunctionDef) and found.name == code.co_name else None


def site_of(frame: FrameType | None) -> str:
    return f"{frame.f_code.co_filename}:{frame.f_lineno}" if frame else "unknown:0"


def _plain(value: Any) -> Any:
    if value is None or type(value) in (int, float, bool, str):
        return value
    if hasattr(value, "shape") and hasattr(value, "dtype"):
        return f"{value.dtype}{list(value.shape)}".removeprefix("torch.")
    return str(value)
