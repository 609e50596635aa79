"""Holds what a script's process and its supervisor tell each other.

A script runs in rounds. When it reads a value that was not computed, the round is abandoned, and the next one
computes what that value came from.
"""

import contextlib
import json
import mmap
import os
import tempfile
import time
from collections.abc import Iterable, Iterator
from pathlib import Path

MAX_ROUNDS = 5
_STOPPED_FOR, _STOPPED_AT, _ABANDONED, _STARTED = range(4)


class Round:
    def __init__(self, scratch: str, wanted: dict[str, str], *, is_last: bool) -> None:
        self.wanted = wanted
        """This round computes these origins after all. Each key has the name that the user sees."""
        self.is_last = is_last
        self.folder = Path(tempfile.mkdtemp(dir=scratch))
        # Not through `struct`, which clears a field before it writes it: the supervisor may read at any moment.
        self._shared = memoryview(mmap.mmap(-1, 32)).cast("d")
        self._asked: set[str] = set()
        self._launched: set[str] = set()
        self.start_clock()

    @property
    def running(self) -> str | None:
        """Returns the test that the process is in, if it runs a suite."""
        return None

    @contextlib.contextmanager
    def clock_stopped(self) -> Iterator[None]:
        """Waiting for the compiler does not count against the script's time."""
        self._shared[_STOPPED_AT] = started = time.monotonic()
        try:
            yield
        finally:
            self._shared[_STOPPED_FOR] += time.monotonic() - started
            self._shared[_STOPPED_AT] = 0

    def start_clock(self) -> None:
        self._shared[_STARTED] = time.monotonic()
        self._shared[_STOPPED_FOR] = 0

    @property
    def seconds(self) -> float:
        return (self._shared[_STOPPED_AT] or time.monotonic()) - self._shared[_STARTED] - self._shared[_STOPPED_FOR]

    @property
    def is_abandoned(self) -> bool:
        return bool(self._shared[_ABANDONED])

    def abandon(self, origins: dict[str, str]) -> None:
        self._append("wanted", (json.dumps(item) for item in origins.items() if item[0] not in self._asked))
        self._asked.update(origins)
        self._shared[_ABANDONED] = 1

    def before_change(self) -> None:
        """Ends an abandoned round before the script changes a file, which the next round would find."""
        if self._shared[_ABANDONED]:
            os._exit(0)

    def owe(self, kernels: dict[str, str]) -> None:
        """The script launched these before anything went wrong, so the next round must launch them too."""
        self._append("owed", map(json.dumps, kernels.items()))

    def owed(self) -> dict[str, str]:
        return dict(map(json.loads, self._lines("owed")))

    def note_launched(self, key: str) -> None:
        if key not in self._launched:
            self._launched.add(key)
            self._append("launched", [json.dumps(key)])

    def launched(self) -> set[str]:
        return set(map(json.loads, self._lines("launched")))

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
