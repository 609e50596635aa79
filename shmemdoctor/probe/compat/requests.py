"""Catches what Triton's launcher hands to its compiler, so that it can be compiled later and elsewhere."""

import contextlib
import copy
import sys
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, replace
from typing import Any

import triton
import triton.compiler

_compile = triton.compiler.compile


@dataclass(frozen=True)
class Request:
    """One kernel with its real specialization and options."""

    source: Any
    target: Any
    options: dict[str, Any]

    @property
    def function(self) -> Any:
        """The JIT function, or None for a kernel given as a file of IR."""
        return getattr(self.source, "fn", None)

    @property
    def name(self) -> str:
        return str(getattr(self.function, "__name__", self.source))

    @property
    def constants(self) -> dict[str, Any]:
        """By argument name; `name.1` is an element of a tuple."""
        names = self.function.arg_names if self.function else ()
        constants = {}
        for key, value in getattr(self.source, "constants", {}).items():
            first, *rest = key if isinstance(key, tuple) else (key,)
            name = first if isinstance(first, str) else names[first]
            constants[".".join([name, *map(str, rest)])] = value.value if type(value).__name__ == "constexpr" else value
        return constants

    @property
    def argument_types(self) -> str:
        """Each argument's type and what is known of its alignment."""
        if self.function is None:
            with open(self.source, errors="replace") as file:
                return file.read()
        attributes = self.source.attrs
        # Before 3.3 this is an object whose repr holds its address.
        described = attributes.to_dict() if hasattr(attributes, "to_dict") else attributes
        return f"{type(self.source).__name__} {self.source.signature} {described}"

    def with_options(self, changes: dict[str, Any]) -> "Request":
        return replace(self, options={**self.options, **changes})

    def unaligned(self) -> "Request":
        """As if nothing were known of any argument's alignment."""
        source = copy.copy(self.source)
        source.attrs = type(source.attrs)()
        return replace(self, source=source)

    def retyped(self, names: Collection[str], old: str, new: str) -> "Request":
        source, arg_names = copy.copy(self.source), self.function.arg_names
        source.signature = {
            key: new if kind == old and (key if isinstance(key, str) else arg_names[key]) in names else kind
            for key, kind in source.signature.items()
        }
        return replace(self, source=source)

    def compile(self) -> Any:
        return _compile(self.source, target=self.target, options=dict(self.options))


@contextlib.contextmanager
def intercept(handle: Callable[[Request], Any], wanted: Callable[[Any], bool] = lambda _: True) -> Iterator[None]:
    """While active, `triton.compile` returns what `handle` makes of each request for a `wanted` JIT function.

    If that is None, the request goes on to whatever compiled before.
    """
    before = triton.compiler.compile

    def compile_instead(src: Any, target: Any = None, options: Any = None, **others: Any) -> Any:
        if wanted(getattr(src, "fn", None)):
            chosen = target or triton.runtime.driver.active.get_current_target()
            parsed = triton.compiler.make_backend(chosen).parse_options(dict(options or {}))
            if (kernel := handle(Request(src, chosen, dict(vars(parsed))))) is not None:
                return kernel
        return before(src, target=target, options=options, **others)

    homes: list[Any] = [triton, triton.compiler, sys.modules["triton.compiler.compiler"]]
    for home in homes:
        home.compile = compile_instead
    try:
        yield
    finally:
        for home in homes:
            home.compile = before
