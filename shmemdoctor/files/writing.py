"""Writes files so that neither a crash nor a second writer loses anything."""

import contextlib
import os
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path

from shmemdoctor.errors import UsageError
from shmemdoctor.files.locks import wait_for_lock

_LOCK_SECONDS = 10


def require_writable(path: Path) -> None:
    """This is checked before the work, which may take minutes."""
    folder = path.resolve().parent
    if path.is_dir():
        raise UsageError(f"cannot write {path}: it is a folder")
    if not path.exists() and not folder.is_dir():
        raise UsageError(f"cannot write {path}: there is no folder {path.parent}")
    if not os.access(path if path.exists() else folder, os.W_OK):
        raise UsageError(f"cannot write {path}: permission denied")


def write_atomically(path: Path, data: bytes) -> None:
    """A reader sees the old content or the new, and never a part."""
    target = path.resolve()
    draft = target.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        draft.write_bytes(data)
        if target.exists():
            shutil.copymode(target, draft)
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    write_bytes(path, text.encode(errors="backslashreplace"))


def write_bytes(path: Path, data: bytes) -> None:
    """Writes a file that the user named, which may also be a pipe or /dev/stdout."""
    with _as_usage_error(path):
        (Path.write_bytes if _is_stream(path) else write_atomically)(path, data)


@contextlib.contextmanager
def updating(path: Path) -> Iterator[None]:
    """Makes other writers wait while this one reads the file and writes it again. No lock file is left beside it."""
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
