"""Catches what Triton's launcher hands to its compiler, so that it can be compiled later and elsewhere."""

import contextlib
import copy
import re
import sys
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, replace
from typing import Any

import triton
import triton.compiler

from shmemdoctor.languages.triton.compat import triton2
from shmemdoctor.languages.triton.compat.target import current_target

_compile = triton.compiler.compile


@dataclass(frozen=True)
class Request:
    """Describes one kernel with its real specialization and options."""

    source: Any
    target: Any
    options: dict[str, Any]

    @property
    def function(self) -> Any:
        """This is the JIT function, or None for a kernel that is given as a file of IR."""
        return getattr(self.source, "fn", None)

    @property
    def name(self) -> str:
        return str(getattr(self.function, "__name__", self.source))

    @property
    def constants(self) -> dict[str, Any]:
        """Returns the constexprs by name. `name.1` is an element of a tuple."""
        names = self.function.arg_names if self.function else ()
        constants = {}
        for key, value in getattr(self.source, "constants", {}).items():
            first, *rest = key if isinstance(key, tuple) else (key,)
            name = first if isinstance(first, str) else names[first]
            constants[".".join([name, *map(str, rest)])] = value.value if type(value).__name__ == "constexpr" else value
        return constants

    @property
    def argument_types(self) -> str:
        """Returns each argument's type and what is known of its alignment."""
        if self.function is None:
            with open(self.source, errors="replace") as file:
                return file.read()
        attributes = self.source.attrs
        # Before 3.3 this is an object whose repr holds its address.
        described = attributes.to_dict() if hasattr(attributes, "to_dict") else attributes
        return f"{type(self.source).__name__} {self.source.signature} {described}"

    @property
    def dtypes(self) -> tuple[str, ...]:
        """Returns the dtypes of its pointers and tensor descriptors, each once."""
        signature = str(list(getattr(self.source, "signature", {}).values()))
        return tuple(dict.fromkeys(re.findall(r"(?:\*k?|tensordesc<)(\w+)", signature)))

    def with_options(self, changes: dict[str, Any]) -> "Request":
        return replace(self, options={**self.options, **changes})

    def retargeted(self, target: Any) -> "Request":
        if triton2.IS_ACTIVE:
            return replace(self, target=target)
        chosen = {name: self.options[name] for name in ("num_warps", "num_stages")}
        return Request(self.source, target, {**default_options(target), **chosen})

    def unaligned(self) -> "Request":
        """Returns the request as if nothing were known of any argument's alignment."""
        source = copy.copy(self.source)
        attributes = source.attrs
        if isinstance(attributes, tuple):  # before 2.3
            source.attrs = attributes._replace(divisible_by_16=())  # type: ignore[attr-defined]
        else:
            source.attrs = type(attributes)()
        return replace(self, source=source)

    def retyped(self, names: Collection[str], old: str, new: str) -> "Request":
        source, arg_names = copy.copy(self.source), self.function.arg_names
        source.signature = {
            key: new if kind == old and (key if isinstance(key, str) else arg_names[key]) in names else kind
            for key, kind in source.signature.items()
        }
        return replace(self, source=source)

    def compile(self) -> Any:
        if triton2.IS_ACTIVE:
            return triton2.compile_with(_compile, self.source, self.target, dict(self.options))
        return _compile(self.source, target=self.target, options=dict(self.options))


def default_options(target: Any) -> dict[str, Any]:
    if triton2.IS_ACTIVE:
        return {"num_warps": 4, "num_stages": 3 if target.arch >= 75 else 2}
    return dict(vars(triton.compiler.make_backend(target).parse_options({})))


@contextlib.contextmanager
def intercept(handle: Callable[[Request], Any], wanted: Callable[[Any], bool] = lambda _: True) -> Iterator[None]:
    """While active, `triton.compile` returns what `handle` makes of each request for a `wanted` JIT function.

    If that is None, the request goes on to whatever compiled before.
    """
    before = triton.compiler.compile

    def compile_instead(src: Any, target: Any = None, options: Any = None, **others: Any) -> Any:
        if wanted(src if hasattr(src, "arg_names") else getattr(src, "fn", None)):
            if triton2.IS_ACTIVE:
                source, parsed = triton2.source_and_options(src, options, others)
                request = Request(source, current_target(), parsed)
            else:
                chosen = target or current_target()
                request = Request(
                    src, chosen, dict(vars(triton.compiler.make_backend(chosen).parse_options(dict(options or {}))))
                )
            if (kernel := handle(request)) is not None:
                return kernel
        given = {name: value for name, value in (("target", target), ("options", options)) if value is not None}
        return before(src, **given, **others)

    homes: list[Any] = [triton, triton.compiler, sys.modules["triton.compiler.compiler"]]
    for home in homes:
        home.compile = compile_instead
    try:
        yield
    finally:
        for home in homes:
            home.compile = before
