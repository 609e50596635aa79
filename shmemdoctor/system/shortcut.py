"""Lets Python read its installed libraries without stopping for the sandbox's tracer.

Importing torch looks at 18,000 paths, and a stop costs far more than the look. The sandbox's filter lets a call that
only reads pass if its folder is `PASS`, which the kernel ignores beside an absolute path, and a listing if its size is
`LISTING_BYTES`. The tracer closes the shortcut when the program changes a library. It can never let a write through.

Any Python may load this file, before it has the package.
"""

from __future__ import annotations

import contextlib
import io
import mmap
import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterable, Iterator
    from typing import Any

PASS, LISTING_BYTES = -7468, 37468
_FILE, _OPEN, _CLOSED = "shortcut", b"1", b"0"
_SIZE_AT, _NAME_AT = 16, 19  # in `struct linux_dirent64`


def offer(folder: str, libraries: Iterable[str]) -> None:
    with open(os.path.join(folder, _FILE), "wb") as file:
        file.write(b"\0".join([_OPEN, *map(os.fsencode, libraries)]))


def close(folder: str) -> None:
    with open(os.path.join(folder, _FILE), "r+b") as file:
        file.write(_CLOSED)


class _Look:
    """Adds options to a built-in function. It is no Python function, since a class must not bind it as a method."""

    def __init__(self, home: Any, name: str, may_pass: Callable[[str], bool], **passing: object) -> None:
        original = self.__wrapped__ = getattr(home, name)
        self.__module__, self.__name__, self.__qualname__ = home.__name__, name, name  # where pickle finds it
        self._may_pass, self._passing = may_pass, passing
        for able in (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks, os.supports_effective_ids):
            able.update([self] if original in able else [])

    def __call__(self, /, *arguments: Any, **options: Any) -> Any:
        path = arguments[0] if arguments else None
        text = path if type(path) is str else os.fspath(path) if isinstance(path, os.PathLike) else None
        if isinstance(text, str) and self._may_pass(text):
            options = {**self._passing, **options}
        return self.__wrapped__(*arguments, **options)

    def __reduce__(self) -> str:
        return str(self.__name__)


def install(folder: str) -> None:
    with open(os.path.join(folder, _FILE), "rb") as file:
        state = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    libraries = tuple(f"{os.fsdecode(path)}/" for path in state[:].split(b"\0")[1:])
    # `realpath` asks of each folder on the way whether it is a link.
    above = {library[:end] for library in libraries for end in range(1, len(library)) if library[end] == "/"}

    def is_inside(path: str) -> bool:
        return f"{path}/".startswith(libraries) and "/.." not in path and state[:1] == _OPEN

    def is_on_the_way(path: str) -> bool:
        return state[:1] == _OPEN if path in above else is_inside(path)

    def read(loader: object, path: str) -> Any:
        if not is_inside(str(path)):
            return read_as_usual(loader, path)
        with open(_open(path, os.O_RDONLY), "rb") as file:
            return file.read()

    def list_modules(finder: Any) -> None:
        if is_inside(finder.path):
            with contextlib.suppress(OSError, KeyError, AttributeError):  # ctypes is not loaded, or libc lacks the call
                finder._path_cache = set(_names_in(finder.path))
                return
        list_as_usual(finder)

    importing: Any = sys.modules["_frozen_importlib_external"]
    read_as_usual, importing.FileLoader.get_data = importing.FileLoader.get_data, read
    list_as_usual, importing.FileFinder._fill_cache = importing.FileFinder._fill_cache, list_modules
    for name, may_pass in (("stat", is_inside), ("access", is_inside), ("lstat", is_on_the_way)):
        setattr(os, name, _Look(os, name, may_pass, dir_fd=PASS))
    importing._path_stat = os.stat
    vars(io)["open"] = _Look(io, "open", is_inside, opener=_open)  # which pathlib calls


def _open(path: str, flags: int) -> int:
    return os.open(path, flags, 0o666, dir_fd=PASS)


def _names_in(folder: str) -> Iterator[str]:
    ctypes = sys.modules["ctypes"]
    fill, buffer = ctypes.pythonapi["getdents64"], ctypes.create_string_buffer(LISTING_BYTES)
    descriptor = _open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        while size := fill(descriptor, buffer, LISTING_BYTES):
            if size < 0:
                raise OSError
            records, start = buffer.raw, 0
            while start < size:
                yield os.fsdecode(records[start + _NAME_AT : records.index(0, start + _NAME_AT)])
                start += int.from_bytes(records[start + _SIZE_AT : start + _SIZE_AT + 2], "little")
    finally:
        os.close(descriptor)
