"""Defines the made-up values that keep their marks while the program works with them.

A float carries them through arithmetic, and reports every other use as a read. The answer of `isnan` and its kind is
given as if made-up values were finite, and keeps their marks in a weaker form.
"""

import functools
import importlib
import json
import math
import operator
import struct
from collections.abc import Callable, Iterable
from dataclasses import astuple, replace
from typing import Any, Protocol, TypeGuard

import torch
from torch.compiler import is_dynamo_compiling

from shmemdoctor.made_up.libraries import IF_FINITE
from shmemdoctor.source import sites
from shmemdoctor.system.monkeypatches import Monkeypatches
from shmemdoctor.tensors import marks
from shmemdoctor.tensors.arguments import blank, blank_result
from shmemdoctor.tensors.marks import EXACT, Origin, Origins

_MOST_FILLED = 1 << 12
_KEEP_UNIFORM = ("any", "all", "sum", "logical_", "bitwise_", "_to_copy")
_ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow")
_COMPARED = ("lt", "le", "gt", "ge", "eq", "ne", "bool", "int", "trunc", "floor", "ceil", "round", "divmod", "rdivmod")
_CONVERTED = ("__float__", "__hash__", "as_integer_ratio", "is_integer", "hex")
_SHOWN = ("__format__", "__repr__", "__str__")
_ERRORS: dict[str, type[Exception]] = {
    **dict.fromkeys(("log", "log2", "log10", "log1p", "sqrt", "acos", "asin", "acosh", "atanh"), ValueError),
    **dict.fromkeys(("exp", "expm1", "pow", "__pow__", "__rpow__"), OverflowError),
}
_MESSENGERS = ("multiprocessing.reduction", "torch.distributed.distributed_c10d")
_UNWATCHED: dict[int, Any] = {}


def weakened(origins: Origins) -> Origins:
    return frozenset(replace(origin, if_finite=True) for origin in origins)


def strengthened(origins: Origins) -> Origins:
    return frozenset(replace(origin, if_finite=False) for origin in origins)


def is_assumed(origins: Origins) -> bool:
    """Tells whether a value with these marks is right, provided that what it was derived from is finite."""
    return bool(origins) and all(origin.if_finite for origin in origins)


def answer_for(shape: Any, storages: list[Any], answer: bool) -> Any:
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        result = _uniform(blank(shape, torch.bool), answer)
    marks.set_place(marks.storage_of(result), marks.first_place(storages))
    marks.set_origins(marks.storage_of(result), weakened(marks.origins_of(storages)))
    return result


def holds_uniform(storages: list[Any]) -> bool:
    return any(hasattr(storage, "_virtual_uniform") for storage in storages)


def of_uniform(name: str, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Returns the result of an operator on large answers, worked out from one element of each, or else None."""
    values = [getattr(storage, "_virtual_uniform", None) for storage in marks.storages_in(args)]
    if None in values or not name.startswith(_KEEP_UNIFORM) or name.endswith("_") or (name == "sum" and values[0]):
        return None
    given = iter(values)
    with torch._C.DisableTorchFunction():
        small = [
            torch.full((1,) * one.dim(), next(given), dtype=one.dtype) if isinstance(one, torch.Tensor) else one
            for one in args
        ]
        return _uniform(blank_result(func, args, kwargs), func(*small, **kwargs).item())


def _uniform(result: Any, value: Any) -> Any:
    if result.numel() <= _MOST_FILLED:
        return result.fill_(value)
    marks.storage_of(result)._virtual_uniform = value
    return result


class Reader(Protocol):
    def deliver(self, value: Any, origins: Origins, how: str) -> Any: ...

    def compared(self, result: Any, origins: Origins, how: str) -> Any: ...

    def show(self, origins: Origins, how: str) -> None: ...

    def may_raise(self, origins: Origins, error: type[Exception]) -> None: ...


class Uncomputed(float):
    origins: Origins
    reader: Reader

    def __new__(cls, value: float, origins: Origins = EXACT, reader: Reader | None = None) -> "Uncomputed":
        if reader is None:  # `statistics` makes its result with the type of the numbers, which it has read by then
            return float(value)  # type: ignore[return-value]
        watch_compiled_code()
        number = super().__new__(cls, value if -math.inf < value < math.inf else 0.0)
        number.origins, number.reader = origins, reader
        return number

    @property
    def real(self) -> "Uncomputed":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        if is_for_another_process():
            marked = float.__float__(self), list(map(astuple, self.origins))
            return operator.methodcaller("_virtual_number", *marked), (_Torch(),)
        return float, (self.reader.deliver(float.__float__(self), self.origins, "__reduce__"),)

    def __copy__(self, _: object = None) -> "Uncomputed":
        return self

    __deepcopy__ = conjugate = __copy__

    def __array_ufunc__(self, function: Any, method: str, *given: Any, **options: Any) -> Any:
        result = getattr(function, method)(*map(_bare, given), **options)
        origins = weakened(origins_in(given)) if function.__name__ in IF_FINITE else origins_in(given)
        return self.reader.deliver(result, origins, function.__name__)


class UncomputedCount(Uncomputed):
    """Stands for an integer. Compiled code would take a subclass of `int` without asking it."""

    def __index__(self) -> int:
        return int(self.reader.deliver(int(_bare(self)), self.origins, "__index__"))

    def __format__(self, layout: str) -> str:
        self.reader.show(self.origins, "__format__")
        return format(int(_bare(self)), layout)


def is_uncomputed(value: Any) -> TypeGuard[Uncomputed]:
    return issubclass(type(value), Uncomputed)  # `isinstance` would ask a proxy for its class


class _Torch:
    """A process that unpickles this imports torch, and so joins the check."""

    def __reduce__(self) -> tuple[Any, ...]:
        return importlib.import_module, ("torch",)


def receive_for(reader: Reader, patches: Monkeypatches) -> None:
    def receive(value: float, origins: list[tuple[Any, ...]]) -> Uncomputed:
        return Uncomputed(value, frozenset(Origin(*fields) for fields in origins), reader)

    def fill_table(original: Any, table: Any, *given: Any, **options: Any) -> None:
        """pandas takes the values without asking them."""
        original(table, *given, **options)
        if origins := origins_in((*given, *options.values())):
            reader.deliver(None, origins, original.__name__)

    def represent(original: Any, dumper: Any, data: Any) -> Any:
        """YAML refuses a float's subclass."""
        is_made_up = is_uncomputed(data)
        return original(dumper, reader.deliver(_bare(data), data.origins, "represent") if is_made_up else data)

    def watch_pandas(pandas: Any) -> None:
        for kind in (pandas.DataFrame, pandas.Series):
            patches.wrap(kind, "__init__", fill_table)
            patches.wrap(kind, "__setitem__", fill_table)
        patches.wrap(pandas.DataFrame, "insert", fill_table)

    patches.set(torch, "_virtual_number", receive)
    patches.when_imported("pandas", watch_pandas)
    patches.when_imported(
        "yaml.representer", lambda one: patches.wrap(one.BaseRepresenter, "represent_data", represent)
    )


def is_for_another_process() -> bool:
    """Tells whether what is being pickled goes straight to another process of the program."""
    modules = (frame.f_globals.get("__name__") or "" for frame in sites.frames())
    return next((name for name in modules if not name.startswith(("torch.ser", "torch.stor"))), "") in _MESSENGERS


def origins_in(values: Iterable[Any]) -> Origins:
    numbers = _numbers_in(values)
    return EXACT.union(*[number.origins for number in numbers]) if numbers else EXACT


def _numbers_in(values: Iterable[Any], depth: int = 0) -> list[Uncomputed]:
    if not watch_compiled_code.cache_info().currsize:  # until then, none has been made
        return []
    found = []
    for value in values:
        if is_uncomputed(value):
            found.append(value)
        elif isinstance(value, (list, tuple, dict)) and depth < 8:
            found += _numbers_in(value.values() if isinstance(value, dict) else value, depth + 1)
    return found


def _bare(value: Any) -> Any:
    return float.__float__(value) if is_uncomputed(value) else value


def _watched(function: Any) -> Any:
    @functools.wraps(function)
    def watching(*given: Any, **options: Any) -> Any:
        if is_dynamo_compiling():
            return function(*given, **options)
        numbers = _numbers_in(given)
        if not numbers:
            return function(*given, **options)
        try:
            result = function(*given, **options)
        except (ValueError, OverflowError):  # only because the value is made up
            result = 0.0
        return _outcome(result, numbers, function.__name__)

    _UNWATCHED[id(watching)] = function
    return watching


@functools.cache
def watch_compiled_code() -> None:
    """`math`, `struct` and `json` take the value of a float without asking it."""
    for name, function in list(vars(math).items()):
        if type(function) is type(len):
            setattr(math, name, _watched(function))
    struct.pack, struct.pack_into = _watched(struct.pack), _watched(struct.pack_into)
    json.JSONEncoder.iterencode = _watched(json.JSONEncoder.iterencode)  # type: ignore[method-assign]


def unwatched(value: Any) -> Any:
    return _UNWATCHED.get(id(value), value)


def _is_infinite(value: Any) -> bool:
    return type(value) is float and abs(value) == math.inf


def _outcome(result: Any, numbers: list[Uncomputed], how: str, *, is_guard: bool = False) -> Any:
    origins, reader = origins_in(numbers), numbers[0].reader
    if how in _ERRORS:
        reader.may_raise(origins, _ERRORS[how])
    if type(result) is float:
        return Uncomputed(result, origins, reader)
    if result is NotImplemented:
        return result
    return reader.compared(result, weakened(origins) if is_guard or how in IF_FINITE else origins, how)


def _operator(name: str) -> Callable[..., Any]:
    def method(self: Uncomputed, *others: Any) -> Any:
        try:
            result = getattr(float, name)(self, *others)
        except (ZeroDivisionError, OverflowError):  # only because the value is made up
            result = 0.0
        if name.endswith(("div__", "mod__")):
            divisor = self if name.startswith("__r") else others[0]
            if is_uncomputed(divisor):
                self.reader.may_raise(divisor.origins, ZeroDivisionError)
        is_guard = name in ("__eq__", "__ne__") and (others[0] is self or _is_infinite(others[0]))
        return _outcome(result, _numbers_in((self, *others)), name, is_guard=is_guard)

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
