"""Keeps the rounds of a test suite. Each test has its own, so that the other tests need not run again.

Holds what the workers of one suite agree on, through files: who runs a test, and who examines a launch.
"""

import json
from typing import NamedTuple

from shmemdoctor.program.rounds import MAX_ROUNDS, Firsts, Round

_LEAST_GRACE = 3.0


class AttemptAbandoned(BaseException):
    """Ends a test that has gone on for long enough on wrong values."""


class Repeat(NamedTuple):
    key: str
    """The key names the test."""
    wanted: dict[str, str]
    number: int
    needs_fresh_layer: bool
    """The test has changed files, which the repeat must not find."""


class Attempts(Round):
    def __init__(self, scratch: str, firsts: Firsts, folder: str | None = None) -> None:
        # Neither collection nor the work of a test's child can be repeated.
        super().__init__(scratch, {}, is_last=True, firsts=firsts, folder=folder)
        self._missing: dict[str, str] = {}
        self._number, self._deadline, self._changes_before = 0, 0.0, 0

    @property
    def running(self) -> str | None:
        test: str | None = (self.journal("tests").read() or [[None]])[-1][0]
        return test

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
        """The test goes on for a while, to show what else it reads."""
        if not self._missing:
            self._deadline = self.seconds + max(_LEAST_GRACE, self.seconds)
        self._missing.update(origins)
        if self.seconds > self._deadline:
            raise AttemptAbandoned


class Share(Firsts):
    def claim(self, group: str, worker: int) -> bool:
        """Tells whether these tests are this worker's: the first to ask gets them, for good."""
        return self.offer("group", group, str(worker))[0] == str(worker)

    def start(self, test: str) -> bool:
        """Returns False if the test has been started before, by a process that has since died."""
        return self.offer("started", test, "yes")[1]
