"""Turns records into the plain values of JSON and TOML and back, checked against their annotations.

A stored format is a dataclass. `decode` reads what the tool wrote, and `decode_table` what a person may have.
"""

import dataclasses
import functools
import types
import typing
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, TypeVar

from shmemdoctor.errors import UsageError, suggestion

T = TypeVar("T")
_Steps = tuple[str | int, ...]  # the keys and indices that lead to a value
_KINDS = {
    str: ("a string", "strings"),
    int: ("a whole number", "whole numbers"),
    float: ("a number", "numbers"),
    bool: ("true or false", "booleans"),
    list: ("a list", "lists"),
    dict: ("a table", "tables"),
}


class DecodeError(ValueError):
    """A value does not have the shape of its record."""


class StoredAs(NamedTuple):
    """In `Annotated`, says that a value is stored in another shape, or needs a check that its type cannot express."""

    shape: object
    convert: Callable[[Any], object]
    """Makes the value from what is stored. Its `UsageError` is given the name of the file and the table."""


@dataclasses.dataclass(frozen=True)
class _Versioned:
    format: int


def encode(value: Any) -> Any:
    if dataclasses.is_dataclass(value):
        return {field.name: encode(getattr(value, field.name)) for field in dataclasses.fields(value)}
    if isinstance(value, dict):
        return {key: encode(item) for key, item in value.items()}
    if isinstance(value, (tuple, list)):
        return [encode(item) for item in value]
    return str(value) if isinstance(value, Path) else value


def decode(record: type[T], data: object, name: str | None = None) -> T:
    """Builds `record` from `data`. Unknown keys are ignored, so that what a later release wrote still opens."""
    return typing.cast(T, _Decoder(name or record.__name__).value(record, data, ()))


def decode_table(
    record: type[T],
    data: dict[str, Any],
    where: str,
    *,
    newest_format: int | None = None,
    ignores_unknown: bool = False,
    error: type[UsageError] = UsageError,
) -> T:
    """Builds `record` from a table of a user's file. The `format` is checked first, since another has other keys."""
    if newest_format:
        found = decode_table(_Versioned, data, where, ignores_unknown=True, error=error).format
        if not 1 <= found <= newest_format:
            cause = f"format {found} is not known to this shmemdoctor, which reads up to format {newest_format}"
            raise error(f"{where}: {cause}")
    try:
        return typing.cast(T, _TableDecoder(where, ignores_unknown).value(record, data, ()))
    except DecodeError as failure:
        raise error(str(failure)) from None


@dataclasses.dataclass(frozen=True)
class _Decoder:
    name: str
    ignores_unknown: bool = True

    def value(self, shape: Any, data: Any, steps: _Steps) -> Any:
        if type(data) is shape or shape is object or (shape is float and type(data) is int):
            return data
        origin, parts = typing.get_origin(shape), typing.get_args(shape)
        if origin is Annotated:
            return self._converted(parts[1], data, steps)
        if origin in (typing.Union, types.UnionType):
            return self._one_of(shape, data, steps)
        if origin is Literal and data in parts:
            return data
        if origin is tuple and isinstance(data, list):
            return tuple(self.value(parts[0], item, (*steps, index)) for index, item in enumerate(data))
        if origin is dict and isinstance(data, dict):
            return {key: self.value(parts[1], item, (*steps, key)) for key, item in data.items()}
        if dataclasses.is_dataclass(shape) and isinstance(data, dict):
            return self._record(shape, data, steps)
        if shape is Path and isinstance(data, str):
            return Path(data)
        raise DecodeError(self._misfit(shape, data, steps))

    def _converted(self, stored: StoredAs, data: Any, steps: _Steps) -> object:
        try:
            return stored.convert(self.value(stored.shape, data, steps))
        except UsageError as error:
            table = steps if isinstance(data, dict) else _table_and_key(steps)[0]
            raise DecodeError(f"{self._place(table)}: {error}") from None

    def _one_of(self, union: Any, data: Any, steps: _Steps) -> Any:
        options = typing.get_args(union)
        if type(data) in options or (float in options and type(data) is int):
            return data
        errors = []
        for option in options:
            if _plain_type(option) is type(data):
                try:
                    return self.value(option, data, steps)
                except DecodeError as error:
                    errors.append(error)
        raise errors[0] if errors else DecodeError(self._misfit(union, data, steps))

    def _record(self, record: Any, data: dict[str, Any], steps: _Steps) -> Any:
        known = _fields_by_key(record)
        for key in data:
            if key not in known and not self.ignores_unknown:
                raise DecodeError(f"{self._place(steps)}: unknown key {key!r}{suggestion(key, known)}")
        values = {}
        for key, (field, shape) in known.items():
            if key in data:
                values[field.name] = self.value(shape, data[key], (*steps, key))
            elif field.default is dataclasses.MISSING and field.default_factory is dataclasses.MISSING:
                raise DecodeError(self._lack(key, steps))
        return record(**values)

    def _place(self, steps: _Steps) -> str:
        return self.name + "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in steps)

    def _lack(self, key: str, steps: _Steps) -> str:
        return f"{self._place(steps)} lacks {key}"

    def _misfit(self, shape: Any, data: object, steps: _Steps) -> str:
        return f"{self._place(steps)} cannot be {data!r:.60}"


class _TableDecoder(_Decoder):
    """Words its errors for the person who must mend the file: `fixes.toml, [[fix]] 2: 'arch' is missing`."""

    def _place(self, steps: _Steps) -> str:
        names = [self.name]
        for step in steps:
            names.append(f"[{names.pop()}] {step + 1}" if isinstance(step, int) else f"[{step}]")
        return ", ".join(names)

    def _lack(self, key: str, steps: _Steps) -> str:
        return f"{self._place(steps)}: {key!r} is missing"

    def _misfit(self, shape: Any, data: object, steps: _Steps) -> str:
        table, key = _table_and_key(steps)
        if isinstance(steps[-1], int):
            cause = f"a list of {_described(shape, is_plural=True)}, but holds"
        elif typing.get_origin(shape) is Literal and isinstance(data, str):
            cause = f"one of {', '.join(typing.get_args(shape))}, not"
        else:
            cause = f"{_described(shape)}, not"
        return f"{self._place(table)}: {key!r} must be {cause} {data!r:.60}"


@functools.cache
def _fields_by_key(record: Any) -> dict[str, tuple[dataclasses.Field[Any], Any]]:
    """A field whose stored key is not its name gives that `key` in its metadata."""
    shapes = typing.get_type_hints(record, include_extras=True)
    return {field.metadata.get("key", field.name): (field, shapes[field.name]) for field in dataclasses.fields(record)}


def _table_and_key(steps: _Steps) -> tuple[_Steps, str]:
    *table, last = steps
    return (tuple(table), last) if isinstance(last, str) else _table_and_key(tuple(table))


def _plain_type(shape: Any) -> Any:
    """Returns the type of JSON or TOML in which a shape is stored."""
    origin = typing.get_origin(shape) or shape
    if origin is Literal:
        return type(typing.get_args(shape)[0])
    return dict if dataclasses.is_dataclass(shape) else {tuple: list, Path: str}.get(origin, origin)


def _described(shape: Any, is_plural: bool = False) -> str:
    origin, parts = typing.get_origin(shape), typing.get_args(shape)
    if origin is Annotated:
        return _described(parts[1].shape, is_plural)
    if origin in (typing.Union, types.UnionType):
        unsaid = (types.NoneType, int) if float in parts else (types.NoneType,)
        return " or ".join(_described(part, is_plural) for part in parts if part not in unsaid)
    one, several = _KINDS[_plain_type(shape)]
    kind = several if is_plural else one
    return f"{kind} of {_described(parts[0], is_plural=True)}" if origin is tuple else kind
