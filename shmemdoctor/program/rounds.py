"""Holds what the processes of a program and their supervisor tell each other, in files that outlast any of them.

When a program reads a value that was not computed, its round is abandoned, and the next one computes what that value
came from. In a suite each test has rounds of its own, so that the other tests need not run again.
"""

import contextlib
import functools
import json
import mmap
import os
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import psutil

from shmemdoctor.system.digests import digest
from shmemdoctor.system.journal import Journal
from shmemdoctor.system.locks import lock_byte, try_lock

MAX_ROUNDS = 5
_FIELDS = _TICKS, _STARTED, _LAST_NEWS, _ABANDONED, _STOPPING, _ENDED, _HAS_DEATH, _CHANGES, _FIRST = range(9)
_LEAST_GRACE = 3.0


class Firsts:
    """Decides which of several processes is the first to do something."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def index_of(self, identity: tuple[str, ...]) -> tuple[int, bool]:
        """Gives a launch its index, and says whether this process is the first to make it."""
        with (self.folder / "launches").open("ab") as counter:
            lock_byte(counter)
            index, is_first = self.offer("launch", " ".join(identity), str(os.fstat(counter.fileno()).st_size))
            if is_first:
                counter.write(b".")
        return int(index), is_first

    def offer(self, kind: str, key: str, value: str) -> tuple[str, bool]:
        """Returns the first value that was offered for the key, and whether it is this one. Making a link is atomic."""
        path = self.folder / f"{kind}-{digest(key.encode(errors='backslashreplace'))}"
        try:
            path.symlink_to(value)
        except FileExistsError:
            return str(path.readlink()), False
        return value, True


class Round:
    """One start of a program, as each of its processes and its supervisor see it."""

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
        with self._holding("waiting"):
            yield

    @contextlib.contextmanager
    def starting_up(self) -> Iterator[None]:
        """A server is not quiet before it is up, however long it launches nothing new."""
        with self._holding("starting"):
            yield
            self._shared[_LAST_NEWS] = self._shared[_LAST_NEWS] and self._shared[_TICKS]

    @contextlib.contextmanager
    def _holding(self, name: str) -> Iterator[None]:
        with open(self.folder / name, "a+b") as file:
            lock_byte(file, shared=True)
            yield

    def _is_held(self, name: str) -> bool:
        with open(self.folder / name, "ab") as file:
            return not try_lock(file, 0)

    def tick(self) -> None:
        """The supervisor moves the clock on."""
        before, self._ticked = self._ticked, time.monotonic()
        if not self.is_clock_stopped():
            self._shared[_TICKS] += self._ticked - before

    def is_clock_stopped(self) -> bool:
        return self._is_held("waiting")

    def start_clock(self) -> None:
        self._shared[_STARTED] = self._shared[_TICKS]

    @property
    def seconds(self) -> float:
        return self._shared[_TICKS] - self._shared[_STARTED]

    def end_of_grace(self) -> float:
        """Returns until when a round that is abandoned now may go on, on wrong values, to show what else it reads."""
        return self.seconds + max(_LEAST_GRACE, self.seconds)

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
        is_up = self._shared[_LAST_NEWS] and not self._is_held("starting")
        return self._shared[_TICKS] - self._shared[_LAST_NEWS] if is_up else 0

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

    def members(self) -> list[int]:
        """Returns the children that have joined the round, in that order."""
        return [pid for pid, *_ in self.journal("members").read()]

    def note_first(self) -> None:
        self._shared[_FIRST] = os.getpid()

    def is_whole_program(self) -> bool:
        """Tells whether no other process of the program runs, or waits for this one."""
        me = psutil.Process()
        others = set(self.members()) - {me.pid}
        return self._shared[_FIRST] == me.pid and not me.children() and not any(map(psutil.pid_exists, others))

    def ended_on_purpose(self) -> set[int]:
        """Returns the processes and groups that the program itself has stopped, or has replaced by `exec`."""
        return {pid for (pid,) in self.journal("ended-on-purpose").read()}

    def mark_ended(self) -> None:
        """The program has ended in a way that is accounted for."""
        if not self.is_stopping():
            self._shared[_ENDED] = 1

    def excuse_exit(self) -> None:
        """However this process exits, it has hidden no launch."""
        self.journal("excused").append(os.getpid())

    def excused(self) -> set[int]:
        return {pid for (pid,) in self.journal("excused").read()}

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


class GraceEnded(BaseException):
    """Ends a test that has gone on for long enough on wrong values."""


class Repeat(NamedTuple):
    """Asks that the test with this key runs again."""

    key: str
    wanted: dict[str, str]
    number: int
    needs_fresh_layer: bool
    """The test has changed files, which the repeat must not find."""


class SuiteRound(Round):
    """One start of a suite's worker. Only the test at hand is ever abandoned, and it is repeated in a new fork."""

    def __init__(self, scratch: str, firsts: Firsts, folder: str | None = None) -> None:
        # Neither collection nor the work of a test's child can be repeated.
        super().__init__(scratch, {}, is_last=True, firsts=firsts, folder=folder)
        self._missing: dict[str, str] = {}
        self._number, self._deadline, self._changes_before = 0, 0.0, 0

    @property
    def running(self) -> str | None:
        begun = self.journal("tests").read()
        return begun[-1][0] if begun else None

    @property
    def attempt(self) -> int:
        return len(self.journal("repeats").read())

    def enter_fork(self) -> None:
        self.is_last = True

    def begin(self, test: str | None, repeat: Repeat | None = None) -> None:
        self.journal("tests").append(test)
        self.wanted, self._number = (repeat.wanted, repeat.number) if repeat else ({}, 1)
        self.is_last = test is None or self._number == MAX_ROUNDS
        self._changes_before = self.changes
        self.start_clock()

    def ask_for_repeat(self, key: str) -> None:
        repeat = Repeat(key, {**self.wanted, **self._missing}, self._number + 1, self.changes > self._changes_before)
        (self.folder / "repeat").write_text(json.dumps(repeat))

    def take_repeat(self) -> Repeat | None:
        """Returns what the last process asked for. One that needs a fresh layer stays for the supervisor too."""
        if not (path := self.folder / "repeat").exists():
            return None
        repeat = Repeat(*json.loads(path.read_text()))
        if not repeat.needs_fresh_layer:
            path.unlink()
        self.journal("repeats").append()
        return repeat

    @property
    def is_abandoned(self) -> bool:
        return bool(self._missing)

    def abandon(self, origins: dict[str, str]) -> None:
        if not self._missing:
            self._deadline = self.end_of_grace()
        self._missing.update(origins)
        if self.seconds > self._deadline:
            raise GraceEnded
