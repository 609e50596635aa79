"""Defines a float that was never computed. Arithmetic carries its origins along, and every other use is a read."""

import functools
import json
import math
import struct
from collections.abc import Callable, Iterable
from typing import Any, Protocol

from shmemdoctor.tensors.marks import EXACT, Origins

_ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow")
_COMPARED = ("lt", "le", "gt", "ge", "eq", "ne", "bool", "int", "trunc", "floor", "ceil", "round", "divmod", "rdivmod")
_CONVERTED = ("__float__", "__hash__", "as_integer_ratio", "is_integer", "hex")
_SHOWN = ("__format__", "__repr__", "__str__")


class Reader(Protocol):
    def deliver(self, value: Any, origins: Origins, how: str) -> Any: ...

    def compared(self, result: Any, origins: Origins, how: str) -> Any: ...

    def show(self, origins: Origins, how: str) -> None: ...


class Uncomputed(float):
    origins: Origins
    reader: Reader

    def __new__(cls, value: float, origins: Origins, reader: Reader) -> "Uncomputed":
        _watch_compiled_code()
        number = super().__new__(cls, value)
        number.origins, number.reader = origins, reader
        return number

    @property
    def real(self) -> "Uncomputed":
        return self

    def __reduce__(self) -> tuple[type, tuple[float]]:
        return float, (self.reader.deliver(float.__float__(self), self.origins, "__reduce__"),)

    def __copy__(self, _: object = None) -> "Uncomputed":
        return self

    __deepcopy__ = conjugate = __copy__

    def __array_ufunc__(self, function: Any, method: str, *given: Any, **options: Any) -> Any:
        result = getattr(function, method)(*map(_bare, given), **options)
        return self.reader.deliver(result, origins_in(given), function.__name__)


def origins_in(values: Iterable[Any]) -> Origins:
    return EXACT.union(*(number.origins for number in _numbers_in(values)))


def _numbers_in(values: Iterable[Any], depth: int = 0) -> list[Uncomputed]:
    found = []
    for value in values if _watch_compiled_code.cache_info().currsize else ():  # until one is made, there is none
        if type(value) is Uncomputed:
            found.append(value)
        elif isinstance(value, (list, tuple, dict)) and depth < 8:
            found += _numbers_in(value.values() if isinstance(value, dict) else value, depth + 1)
    return found


def _bare(value: Any) -> Any:
    return float.__float__(value) if type(value) is Uncomputed else value


@functools.cache
def _watch_compiled_code() -> None:
    """`math`, `struct` and `json` take the value of a float without asking it."""

    def watched(function: Any) -> Any:
        @functools.wraps(function)
        def call(*given: Any, **options: Any) -> Any:
            if not (numbers := _numbers_in(given)):
                return function(*given, **options)
            try:
                result = function(*given, **options)
            except (ValueError, OverflowError):  # only because the value is made up
                result = 0.0
            return _outcome(result, numbers, function.__name__)

        return call

    for name, function in list(vars(math).items()):
        if type(function) is type(len):
            setattr(math, name, watched(function))
    struct.pack, struct.pack_into = watched(struct.pack), watched(struct.pack_into)
    json.JSONEncoder.iterencode = watched(json.JSONEncoder.iterencode)  # type: ignore[method-assign]


def _outcome(result: Any, numbers: list[Uncomputed], how: str) -> Any:
    origins, reader = origins_in(numbers), numbers[0].reader
    if type(result) is float:
        return Uncomputed(result, origins, reader)
    return result if result is NotImplemented else reader.compared(result, origins, how)


def _operator(name: str) -> Callable[..., Any]:
    def method(self: Uncomputed, *others: Any) -> Any:
        try:
            result = getattr(float, name)(self, *others)
        except (ZeroDivisionError, OverflowError):  # only because the value is made up
            result = 0.0
        return _outcome(result, _numbers_in((self, *others)), name)

    return method


def _conversion(name: str) -> Callable[..., Any]:
    def method(self: Uncomputed, *others: Any) -> Any:
        result = getattr(float, name)(_bare(self), *others)
        if name not in (*_SHOWN, "__hash__"):
            return self.reader.deliver(result, self.origins, name)
        self.reader.show(self.origins, name)
        return result

    return method


for _name in (*_ARITHMETIC, *(f"r{name}" for name in _ARITHMETIC), "neg", "pos", "abs", *_COMPARED):
    setattr(Uncomputed, f"__{_name}__", _operator(f"__{_name}__"))
for _name in (*_CONVERTED, *_SHOWN):
    setattr(Uncomputed, _name, _conversion(_name))
