"""Passes records between processes, as lines of JSON that any of them appends to a file.

A process can write one whole, whatever the program has done to its descriptors, and what was written survives a crash.
The writer is in the start-up hook, which needs it in a Python that may lack this package.
"""

import contextlib
import json
import os
from pathlib import Path
from typing import Any

from shmemdoctor.system.startup.sitecustomize import append_record


class Journal:
    def __init__(self, path: Path) -> None:
        self._path = str(path)
        self._seen: tuple[list[Any], int] = [], 0
        """The records and the offset after them change in one step, since a program's threads share them."""

    def append(self, *record: object) -> None:
        append_record(self._path, *record)

    def read(self) -> list[Any]:
        known, offset = self._seen
        lines = lines_after(self._path, offset)
        if lines:
            self._seen = [*known, *records_in(lines)], offset + len(lines)
        return self._seen[0]


def lines_after(path: str | Path, offset: int) -> bytes:
    """Returns the whole lines that a growing file has from this offset on."""
    with contextlib.suppress(FileNotFoundError):
        if os.access(path, os.F_OK) and os.stat(path).st_size > offset:
            with open(path, "rb") as file:
                file.seek(offset)
                whole, end, _ = file.read().rpartition(b"\n")
            return whole + end
    return b""


def records_in(lines: bytes) -> list[Any]:
    records = []
    for line in filter(None, lines.split(b"\n")):
        with contextlib.suppress(ValueError):  # its writer was killed
            records.append(json.loads(line))
    return records
