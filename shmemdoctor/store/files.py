"""Reads and writes the user's files.

A damaged one is refused with a message that names the cause. Neither a crash nor a second writer loses anything.
"""

import contextlib
import itertools
import json
import os
import re
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import webencodings

from shmemdoctor.errors import UsageError
from shmemdoctor.model.codec import decode_table
from shmemdoctor.system.atomic import write_atomically
from shmemdoctor.system.locks import wait_for_lock

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

# Python can neither print nor compute with values that go far past these.
_DEEPEST, _MOST_BITS = 100, 512
_TOO_DEEP = f"its values are nested too deeply (the limit is {_DEEPEST} levels)"
_TOO_LONG = f"it holds a number that is too long (the limit is {_MOST_BITS} bits)"
_MOST_MIB, _MOST_MIB_OF_TOML, _MOST_DOTS = 256, 8, 250_000
# A string need not be closed, so that none is scanned twice.
_STRING_OR_COMMENT = re.compile(
    r'''"""(?:[^"\\]+|\\.|"(?!""))*"{0,5}|'{3}(?:[^']+|'(?!''))*'{0,5}|"(?:[^"\\\n]+|\\.)*"?|'[^'\n]*'?|#[^\n]*''',
    re.DOTALL,
)
_LONG_KEY = re.compile(rf"(?:\.[ \t]*[\w-]+[ \t]*){{{_DEEPEST}}}")
_LOCK_SECONDS = 10


def read_text(path: Path, error: type[UsageError] = UsageError, errors: str = "strict") -> str:
    """Reads a file that is UTF-8, or has a byte-order mark as PowerShell's UTF-16 does."""
    return _text_of(path, _MOST_MIB_OF_TOML if path.suffix == ".toml" else _MOST_MIB, error, errors)


def _text_of(path: Path, most_mib: int, error: type[UsageError], errors: str = "strict") -> str:
    too_large = error(f"{path} is too large: the limit for such a file is {most_mib} MiB")
    try:
        with path.open("rb") as file:
            if path.stat().st_size > most_mib << 20:
                raise too_large
            # A pipe has no size, and may have no end. One `read` would take all that memory, however small the file.
            chunks = iter(lambda: file.read(1 << 20), b"")
            data = b"".join(itertools.islice(chunks, most_mib + 1))
        if len(data) > most_mib << 20:
            raise too_large
        text: str = webencodings.decode(data, "utf-8", errors)[0]
    except OSError as failure:
        raise error(f"cannot read {path}: {failure.strerror}") from None
    except UnicodeDecodeError as failure:
        line = failure.object.count(b"\n", 0, failure.start) + 1
        raise error(f"{path} is not valid {failure.encoding.upper()} on line {line}: save it as UTF-8") from None
    if "\0" in text:
        raise error(f"{path} is not a text file, or is UTF-16 with no byte-order mark: save it as UTF-8")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_toml(path: Path, error: type[UsageError] = UsageError) -> dict[str, Any]:
    text = _text_of(path, _MOST_MIB_OF_TOML, error)
    # The parser takes memory for each dot of a key, and for the square of its length.
    keys = _STRING_OR_COMMENT.sub("s", text)
    if keys.count(".") > _MOST_DOTS:
        raise error(f"{path} is too large: the limit for such a file is {_MOST_DOTS} dots outside its strings")
    if _LONG_KEY.search(keys):
        raise error(f"{path} is not valid TOML: {_TOO_DEEP}")
    return dict(_parsed(path, text, "TOML", tomllib.loads, error))


def read_json(path: Path) -> Any:
    return _parsed(path, _text_of(path, _MOST_MIB, UsageError), "JSON", json.loads, UsageError)


def _parsed(path: Path, text: str, kind: str, parse: Callable[[str], Any], error: type[UsageError]) -> Any:
    try:
        document = parse(text)
        excess = _excess_in(document)
    except (tomllib.TOMLDecodeError, json.JSONDecodeError) as failure:
        conflict = "; it holds the marks of a merge conflict" if "\n<<<<<<< " in text else ""
        raise error(f"{path} is not valid {kind}: {failure}{conflict}") from None
    except MemoryError:
        raise error(f"{path} is too large for the memory that is free") from None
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


def require_writable(path: Path) -> None:
    """Refuses a path that cannot be written, before the work starts, which may take minutes."""
    folder = path.resolve().parent
    if path.is_dir():
        raise UsageError(f"cannot write {path}: it is a folder")
    if not path.exists() and not folder.is_dir():
        raise UsageError(f"cannot write {path}: there is no folder {path.parent}")
    if not os.access(path if path.exists() else folder, os.W_OK):
        raise UsageError(f"cannot write {path}: permission denied")


def write_text(path: Path, text: str) -> None:
    write_bytes(path, text.encode(errors="backslashreplace"))


def write_bytes(path: Path, data: bytes) -> None:
    """Writes a file that the user named, which may also be a pipe or /dev/stdout."""
    with _as_usage_error(path):
        (Path.write_bytes if _is_stream(path) else write_atomically)(path, data)


@contextlib.contextmanager
def updating(path: Path) -> Iterator[None]:
    """Makes other writers wait while this one reads the file and writes it again. No lock file is left beside it."""
    if sys.platform == "win32":
        from shmemdoctor.system.windows import turn_at

        with _as_usage_error(path), turn_at(path, _LOCK_SECONDS):
            yield
        return
    while not _is_stream(path):
        with _as_usage_error(path), path.open("ab") as file:
            if not wait_for_lock(file, _LOCK_SECONDS):
                raise UsageError(f"cannot write {path}: another process has had it locked for {_LOCK_SECONDS} s")
            # The writer that held the lock has replaced the file, so the lock may be on the old one.
            if os.path.samestat(os.fstat(file.fileno()), path.stat()):
                yield
                return
    yield


def _is_stream(path: Path) -> bool:
    return path.exists() and not path.is_file()


@contextlib.contextmanager
def _as_usage_error(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as failure:
        raise UsageError(f"cannot write {path}: {failure.strerror}") from None


@dataclass(frozen=True)
class NotebookCell:
    number: int
    """Cells are counted from 1, and text cells count too."""
    source: str
    may_raise: bool


@dataclass(frozen=True)
class _Kernelspec:
    language: str = "python"


@dataclass(frozen=True)
class _Metadata:
    kernelspec: _Kernelspec = _Kernelspec()


@dataclass(frozen=True)
class _CellMetadata:
    tags: tuple[str, ...] = ()


@dataclass(frozen=True)
class _Notebook:
    cells: tuple[dict[str, object], ...]
    metadata: _Metadata = _Metadata()


@dataclass(frozen=True)
class _StoredCell:
    cell_type: Literal["code", "markdown", "raw"]
    source: tuple[str, ...] | str = ""
    metadata: _CellMetadata = _CellMetadata()


def read_cells(path: Path) -> list[NotebookCell]:
    document = read_json(path)
    if not isinstance(document, dict) or document.get("nbformat") != 4:
        raise UsageError(f"{path} is not a notebook of format 4; `jupyter nbconvert --to notebook` upgrades older ones")
    notebook = decode_table(_Notebook, document, str(path), ignores_unknown=True)
    language = notebook.metadata.kernelspec.language
    if not language.lower().startswith("python"):
        raise UsageError(f"{path} is written in {language}, and only Python can be checked")
    cells = []
    for number, given in enumerate(notebook.cells, 1):
        if given.get("cell_type") in ("markdown", "raw"):
            continue
        cell = decode_table(_StoredCell, given, f"{path}, cell {number}", ignores_unknown=True)
        if "skip-execution" not in cell.metadata.tags:
            source = "".join(cell.source).replace("\r\n", "\n")
            cells.append(NotebookCell(number, source, "raises-exception" in cell.metadata.tags))
    return cells
