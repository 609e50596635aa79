"""Reading the files that people edit, and writing files so that nothing is ever lost."""

import codecs
import contextlib
import difflib
import json
import os
import shutil
import sys
import uuid
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from shmemdoctor.errors import UsageError

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib


def read_text(path: Path, error: type[UsageError] = UsageError) -> str:
    """UTF-8, or what Windows editors and PowerShell save."""
    try:
        data = path.read_bytes()
    except OSError as failure:
        raise error(f"cannot read {path}: {failure.strerror}") from None
    encodings = ["utf-16"] if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else ["utf-8-sig", "cp1252"]
    for encoding in encodings:
        with contextlib.suppress(UnicodeDecodeError):
            return data.decode(encoding).replace("\r\n", "\n").replace("\r", "\n")
    raise error(f"{path} is not a text file")


def read_toml(path: Path, error: type[UsageError] = UsageError) -> dict[str, Any]:
    try:
        return dict(tomllib.loads(read_text(path, error)))
    except tomllib.TOMLDecodeError as failure:
        raise error(f"{path} is not valid TOML: {failure}") from None


def read_json(path: Path) -> Any:
    text = read_text(path)
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as failure:
        conflict = "; it holds the marks of a merge conflict" if "\n<<<<<<< " in text else ""
        raise UsageError(f"{path} is not valid JSON: {failure}{conflict}") from None


def suggestion(name: str, known: Iterable[str]) -> str:
    close = difflib.get_close_matches(name, list(known), n=1)
    return f"; did you mean {close[0]}?" if close else ""


def require_writable(path: Path) -> None:
    """Checked before the work, which may take minutes."""
    folder = path.resolve().parent
    if path.is_dir():
        raise UsageError(f"cannot write {path}: it is a folder")
    if not path.exists() and not folder.is_dir():
        raise UsageError(f"cannot write {path}: there is no folder {path.parent}")
    if not os.access(path if path.exists() else folder, os.W_OK):
        raise UsageError(f"cannot write {path}: permission denied")


def write_atomically(path: Path, text: str) -> None:
    data = text.encode(errors="backslashreplace")
    try:
        if path.exists() and not path.is_file():  # /dev/stdout, a pipe
            path.write_bytes(data)
            return
        target = path.resolve()
        draft = target.with_name(f".{uuid.uuid4().hex}.tmp")
        try:
            draft.write_bytes(data)
            if target.exists():
                shutil.copymode(target, draft)
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as failure:
        raise UsageError(f"cannot write {path}: {failure.strerror}") from None
