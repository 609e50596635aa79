"""Reads values from a table of a TOML file, with errors that name the file and the key."""

from collections.abc import Collection
from typing import Any, NoReturn, TypeVar

from shmemdoctor.errors import UsageError, suggestion

T = TypeVar("T")

_KINDS = {
    str: "a string",
    int: "a whole number",
    float: "a number",
    bool: "true or false",
    list: "a list",
    dict: "a table",
}


class Table:
    def __init__(self, data: dict[str, Any], where: str, error: type[UsageError] = UsageError) -> None:
        self.data, self.where, self._error = data, where, error

    def fail(self, message: str) -> NoReturn:
        raise self._error(f"{self.where}: {message}")

    def allow_only(self, *keys: str) -> None:
        for key in self.data:
            if key not in keys:
                self.fail(f"unknown key {key!r}{suggestion(key, keys)}")

    def require_format(self, newest: int) -> None:
        if not 1 <= (found := self.get("format", int)) <= newest:
            self.fail(f"format {found} is not known to this shmemdoctor, which reads up to format {newest}")

    def get(self, key: str, kind: type[T], default: T | None = None) -> T:
        if key not in self.data and default is None:
            self.fail(f"{key!r} is missing")
        value: Any = self.data.get(key, default)
        if kind is float and type(value) is int:
            value = float(value)
        if type(value) is not kind:
            self.fail(f"{key!r} must be {_KINDS[kind]}, not {value!r:.60}")
        return value

    def choice(self, key: str, choices: Collection[str], default: str | None = None) -> str:
        if (value := self.get(key, str, default)) not in choices:
            self.fail(f"{key!r} must be one of {', '.join(choices)}, not {value!r}")
        return value

    def strings(self, key: str) -> tuple[str, ...]:
        values = self.get(key, list, [])
        if not all(type(value) is str for value in values):
            self.fail(f"{key!r} must be a list of strings")
        return tuple(values)

    def table(self, key: str) -> "Table":
        return Table(self.get(key, dict, {}), f"{self.where}, [{key}]", self._error)

    def tables(self, key: str) -> list["Table"]:
        values = self.get(key, list, [])
        if not all(type(value) is dict for value in values):
            self.fail(f"{key!r} must be a list of tables, written [[{key}]]")
        return [Table(value, f"{self.where}, [[{key}]] {n}", self._error) for n, value in enumerate(values, 1)]
