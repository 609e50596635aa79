"""Holds what the processes of a program and their supervisor tell each other.

A program runs in rounds. When it reads a value that was not computed, the round is abandoned, and the next one
computes what that value came from.

Holds what the processes of one program tell each other, in files that outlast any of them.
"""

import contextlib
import fcntl
import functools
import hashlib
import json
import mmap
import os
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any


class Journal:
    """Any process appends records, and each reads only those that it has not seen."""

    def __init__(self, path: Path) -> None:
        self._path = str(path)
        self._records: list[Any] = []
        self._offset = 0

    def append(self, *record: object) -> None:
        with open(self._path, "a") as file:
            file.write(json.dumps(record) + "\n")

    def read(self) -> list[Any]:
        if os.access(self._path, os.F_OK) and os.stat(self._path).st_size > (offset := self._offset):
            known = self._records
            with open(self._path, "rb") as file:
                file.seek(offset)
                whole, end, _ = file.read().rpartition(b"\n")
            self._records, self._offset = [*known, *map(json.loads, whole.splitlines())], offset + len(whole + end)
        return self._records


class Firsts:
    """Decides which of several processes is the first to do something."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def index_of(self, identity: tuple[str, ...]) -> tuple[int, bool]:
        """Gives a launch its index, and says whether this process is the first to make it."""
        with (self.folder / "launches").open("ab") as counter:
            fcntl.lockf(counter, fcntl.LOCK_EX)
            index, is_first = self.offer("launch", " ".join(identity), str(os.fstat(counter.fileno()).st_size))
            counter.write(b"." * is_first)
        return int(index), is_first

    def offer(self, kind: str, key: str, value: str) -> tuple[str, bool]:
        """Returns the first value that was offered for the key, and whether it is this one. Making a link is atomic."""
        path = self.folder / f"{kind}-{hashlib.sha256(key.encode(errors='backslashreplace')).hexdigest()}"
        try:
            path.symlink_to(value)
        except FileExistsError:
            return str(path.readlink()), False
        return value, True


MAX_ROUNDS = 5
_FIELDS = _TICKS, _STARTED, _LAST_NEWS, _ABANDONED, _STOPPING, _ENDED, _HAS_DEATH, _CHANGES = range(8)


class Round:
    def __init__(
        self,
        scratch: str,
        wanted: dict[str, str],
        *,
        is_last: bool,
        firsts: Firsts | None = None,
        folder: str | None = None,
    ) -> None:
        """With `folder`, this is a new process's view of a round that exists."""
        self.wanted = wanted
        """This round computes these origins after all. Each key has the name that the user sees."""
        self.is_last = is_last
        self.folder = Path(folder or tempfile.mkdtemp(dir=scratch))
        self.firsts = firsts or Firsts(self.folder)
        self.state = self.folder / "state"
        with self.state.open("a+b") as state:
            state.truncate(8 * len(_FIELDS))
            # Not through `struct`, which clears a field before it writes it: the supervisor may read at any moment.
            self._shared = memoryview(mmap.mmap(state.fileno(), 0)).cast("d")
        self.journal = functools.cache(lambda name: Journal(self.folder / name))
        self._turn = Path(scratch, "turn")
        self._ticked = time.monotonic()
        self._launched: set[str] = set()

    @property
    def running(self) -> str | None:
        """Returns the test that the process is in, if it runs a suite."""
        return None

    @property
    def attempt(self) -> int:
        """What is known of made-up values holds for as long as this number stays."""
        return 0

    def enter_fork(self) -> None:
        """The program has forked, and this is the child."""

    @contextlib.contextmanager
    def clock_stopped(self) -> Iterator[None]:
        """Waiting for the compiler does not count against the program's time. A lock ends with its holder."""
        with open(self.folder / "waiting", "a+b") as waiting:
            fcntl.lockf(waiting, fcntl.LOCK_SH)
            yield

    def tick(self) -> None:
        """The supervisor moves the clock on."""
        before, self._ticked = self._ticked, time.monotonic()
        if not self.is_clock_stopped():
            self._shared[_TICKS] += self._ticked - before

    def is_clock_stopped(self) -> bool:
        with open(self.folder / "waiting", "ab") as waiting, contextlib.suppress(OSError):
            fcntl.lockf(waiting, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return False
        return True

    def start_clock(self) -> None:
        self._shared[_STARTED] = self._shared[_TICKS]

    @property
    def seconds(self) -> float:
        return self._shared[_TICKS] - self._shared[_STARTED]

    def note_news(self) -> None:
        self._shared[_LAST_NEWS] = self._shared[_TICKS] or 1e-9
        self.journal("news").append(os.getpid())

    def news_of(self, pid: int) -> int:
        """Returns how many launches this process has been the first to make."""
        return self.journal("news").read().count([pid])

    @property
    def has_launched(self) -> bool:
        return bool(self._shared[_LAST_NEWS])

    @property
    def quiet_seconds(self) -> float:
        """Returns the time since the last new launch, which is none until there has been one."""
        return self._shared[_TICKS] - self._shared[_LAST_NEWS] if self._shared[_LAST_NEWS] else 0

    def take_turn(self) -> None:
        """Waits until no other run uses the machine's ports, since a program may have fixed ones."""
        with self.clock_stopped():
            while not self._has_turn():
                with contextlib.suppress(FileExistsError):
                    self._turn.symlink_to(self.firsts.folder)
                time.sleep(0.01)

    def end_turn(self) -> None:
        if self._has_turn():
            self._turn.unlink(missing_ok=True)

    def _has_turn(self) -> bool:
        try:  # in one call, since another run may end its turn at any moment
            return self._turn.readlink() == self.firsts.folder
        except FileNotFoundError:
            return False

    @property
    def is_abandoned(self) -> bool:
        return bool(self._shared[_ABANDONED])

    def abandon(self, origins: dict[str, str]) -> None:
        if new := origins.keys() - self.wanted_next().keys():
            self.journal("wanted").append(*((key, origins[key]) for key in sorted(new)))
        self._shared[_ABANDONED] = 1

    def begin_stop(self) -> None:
        self._shared[_STOPPING] = 1

    def is_stopping(self) -> bool:
        """Tells whether the program has been asked to stop, and is only cleaning up."""
        return bool(self._shared[_STOPPING])

    def note_change(self) -> None:
        self._shared[_CHANGES] += 1

    @property
    def changes(self) -> int:
        """Returns how many paths the program has changed in its layer."""
        return int(self._shared[_CHANGES])

    def owe(self, kernels: dict[str, str]) -> None:
        """The program launched these before anything went wrong, so the next round must launch them too."""
        self.journal("owed").append(*kernels.items())

    def owed(self) -> dict[str, str]:
        return self._pairs("owed")

    def note_launched(self, key: str) -> None:
        if key not in self._launched:
            self._launched.add(key)
            self.journal("launched").append(key)

    def launched(self) -> set[str]:
        return {key for (key,) in self.journal("launched").read()}

    def wanted_next(self) -> dict[str, str]:
        return self.wanted | self._pairs("wanted")

    def spare(self, pid: int) -> None:
        """This process is the probe's own, and goes on when the program has ended."""
        self.journal("spared").append(pid)

    def spared(self) -> set[int]:
        return {pid for (pid,) in self.journal("spared").read()}

    def mark_ended(self) -> None:
        """The program has ended in a way that is accounted for."""
        if not self.is_stopping():
            self._shared[_ENDED] = 1

    @property
    def has_ended(self) -> bool:
        return bool(self._shared[_ENDED])

    def note_death(self) -> bool:
        """Returns whether it is the first. Those that follow are mostly its effects, as a launcher's is."""
        is_first, self._shared[_HAS_DEATH] = not self.has_death, 1
        return is_first

    @property
    def has_death(self) -> bool:
        return bool(self._shared[_HAS_DEATH])

    def _pairs(self, name: str) -> dict[str, str]:
        return dict(pair for record in self.journal(name).read() for pair in record)
