"""What a script's process and its supervisor tell each other.

A script runs in rounds. When it reads a value that was not computed, the round is abandoned, and the next one
computes what that value came from.
"""

import contextlib
import json
import mmap
import os
import struct
import tempfile
import time
from collections.abc import Iterable, Iterator
from pathlib import Path

MAX_ROUNDS = 5


class Round:
    def __init__(self, scratch: str, wanted: dict[str, str], *, is_last: bool) -> None:
        self.wanted = wanted
        """What to compute after all: each origin, with how to name it."""
        self.is_last = is_last
        self.folder = Path(tempfile.mkdtemp(dir=scratch))
        self._shared = mmap.mmap(-1, 32)
        self._asked: set[str] = set()
        self.start_clock()

    @property
    def running(self) -> str | None:
        """The test that the process is in, if it runs a suite."""
        return None

    def _get(self, slot: int) -> float:
        return float(struct.unpack_from("d", self._shared, 8 * slot)[0])

    def _set(self, slot: int, value: float) -> None:
        struct.pack_into("d", self._shared, 8 * slot, value)

    @contextlib.contextmanager
    def clock_stopped(self) -> Iterator[None]:
        """Waiting for the compiler does not count against the script's time."""
        self._set(1, started := time.monotonic())
        try:
            yield
        finally:
            self._set(0, self._get(0) + time.monotonic() - started)
            self._set(1, 0)

    def start_clock(self) -> None:
        self._set(3, time.monotonic())
        self._set(0, 0)

    @property
    def seconds(self) -> float:
        return (self._get(1) or time.monotonic()) - self._get(3) - self._get(0)

    @property
    def is_abandoned(self) -> bool:
        return bool(self._get(2))

    def abandon(self, origins: dict[str, str]) -> None:
        self._append("wanted", (json.dumps(item) for item in origins.items() if item[0] not in self._asked))
        self._asked.update(origins)
        self._set(2, 1)

    def wanted_next(self) -> dict[str, str]:
        return {**self.wanted, **dict(map(json.loads, self._lines("wanted")))}

    def spare(self, pid: int) -> None:
        """This process is the probe's own, and goes on when the script has ended."""
        self._append("spared", [str(pid)])

    def spared(self) -> set[int]:
        return set(map(int, self._lines("spared")))

    def mark_ended(self) -> None:
        """The script has ended in a way that is accounted for."""
        self._append("ended", [str(os.getpid())])

    @property
    def has_ended(self) -> bool:
        return bool(self._lines("ended"))

    def _append(self, name: str, lines: Iterable[str]) -> None:
        if text := "".join(f"{line}\n" for line in lines):
            with (self.folder / name).open("a") as file:
                file.write(text)

    def _lines(self, name: str) -> list[str]:
        path = self.folder / name
        return path.read_text().splitlines() if path.exists() else []
