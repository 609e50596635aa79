"""Reads the files that people edit, and refuses a damaged one with a message that names the cause."""

import json
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import webencodings

from shmemdoctor.errors import UsageError

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

# Python can neither print nor compute with values that go far past these.
_DEEPEST, _MOST_BITS = 100, 512
_TOO_DEEP, _TOO_LONG = "its values are nested too deeply", "it holds a number that is too long"


def read_text(path: Path, error: type[UsageError] = UsageError, errors: str = "strict") -> str:
    """The file is UTF-8, or has a byte-order mark as PowerShell's UTF-16 does."""
    try:
        text: str = webencodings.decode(path.read_bytes(), "utf-8", errors)[0]
    except OSError as failure:
        raise error(f"cannot read {path}: {failure.strerror}") from None
    except UnicodeDecodeError as failure:
        line = failure.object.count(b"\n", 0, failure.start) + 1
        raise error(f"{path} is not valid {failure.encoding.upper()} on line {line}: save it as UTF-8") from None
    if "\0" in text:
        raise error(f"{path} is not a text file, or is UTF-16 with no byte-order mark: save it as UTF-8")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_toml(path: Path, error: type[UsageError] = UsageError) -> dict[str, Any]:
    return dict(_parsed(path, "TOML", tomllib.loads, error))


def read_json(path: Path) -> Any:
    return _parsed(path, "JSON", json.loads, UsageError)


def _parsed(path: Path, kind: str, parse: Callable[[str], Any], error: type[UsageError]) -> Any:
    text = read_text(path, error)
    try:
        document = parse(text)
        excess = _excess_in(document)
    except (tomllib.TOMLDecodeError, json.JSONDecodeError) as failure:
        conflict = "; it holds the marks of a merge conflict" if "\n<<<<<<< " in text else ""
        raise error(f"{path} is not valid {kind}: {failure}{conflict}") from None
    except (RecursionError, ValueError) as failure:
        excess = _TOO_DEEP if isinstance(failure, RecursionError) else _TOO_LONG
    if excess:
        raise error(f"{path} is not valid {kind}: {excess}")
    return document


def _excess_in(value: object, depth: int = 0) -> str | None:
    if not isinstance(value, (dict, list)):
        return _TOO_LONG if isinstance(value, int) and value.bit_length() > _MOST_BITS else None
    inner = (_excess_in(item, depth + 1) for item in (value.values() if isinstance(value, dict) else value))
    return _TOO_DEEP if depth == _DEEPEST else next(filter(None, inner), None)
