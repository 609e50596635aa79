"""Turns records into plain JSON values and back, checked against their annotations."""

import dataclasses
import functools
import types
import typing
from typing import Any, Literal, TypeVar

T = TypeVar("T")


class DecodeError(ValueError):
    """A value does not have the shape of its record."""


def encode(value: Any) -> Any:
    if dataclasses.is_dataclass(value):
        return {field.name: encode(getattr(value, field.name)) for field in dataclasses.fields(value)}
    if isinstance(value, dict):
        return {key: encode(item) for key, item in value.items()}
    if isinstance(value, (tuple, list)):
        return [encode(item) for item in value]
    return value


def decode(record: type[T], data: object, name: str | None = None) -> T:
    """Build `record` from `data`. Unknown keys are ignored, so that what a later release wrote still opens."""
    return typing.cast(T, _decode(record, data, name or record.__name__))


@functools.cache
def _annotations(record: type) -> dict[str, Any]:
    return typing.get_type_hints(record)


def _decode(shape: Any, data: Any, where: str) -> Any:
    origin, parts = typing.get_origin(shape), typing.get_args(shape)
    if origin in (typing.Union, types.UnionType):
        return _decode_union(parts, data, where)
    if origin is Literal and data in parts:
        return data
    if origin is tuple and isinstance(data, list):
        return tuple(_decode(parts[0], item, f"{where}[{index}]") for index, item in enumerate(data))
    if origin is dict and isinstance(data, dict):
        return {key: _decode(parts[1], item, f"{where}.{key}") for key, item in data.items()}
    if isinstance(shape, type) and dataclasses.is_dataclass(shape) and isinstance(data, dict):
        return _decode_record(shape, data, where)
    if type(data) is shape or (shape is float and type(data) is int):
        return data
    raise DecodeError(f"{where} cannot be {data!r:.60}")


def _decode_union(options: tuple[Any, ...], data: Any, where: str) -> Any:
    if type(data) in options:
        return data
    errors = []
    for option in options:
        try:
            return _decode(option, data, where)
        except DecodeError as error:
            errors.append(error)
    raise errors[0]


def _decode_record(record: Any, data: dict[str, Any], where: str) -> Any:
    values = {}
    for field in dataclasses.fields(record):
        if field.name in data:
            values[field.name] = _decode(_annotations(record)[field.name], data[field.name], f"{where}.{field.name}")
        elif field.default is dataclasses.MISSING and field.default_factory is dataclasses.MISSING:
            raise DecodeError(f"{where} lacks {field.name}")
    return record(**values)
