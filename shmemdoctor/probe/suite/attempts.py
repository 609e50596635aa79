"""The rounds of a test suite. Each test has its own, all in one process, so that the other tests need not run again."""

import json

from shmemdoctor.probe.rounds import MAX_ROUNDS, Round

_LEAST_GRACE = 3.0


class AttemptAbandoned(BaseException):
    """Ends a test that has gone on for long enough on wrong values."""


class Attempts(Round):
    def __init__(self, scratch: str) -> None:
        super().__init__(scratch, {}, is_last=True)  # collection cannot be repeated
        self._missing: dict[str, str] = {}
        self._number, self._deadline = 0, 0.0

    @property
    def running(self) -> str | None:
        test: str | None = json.loads((self._lines("tests") or ["null"])[-1])
        return test

    def begin(self, test: str | None) -> None:
        self._append("tests", [json.dumps(test)])
        self.wanted, self._missing, self._number = {}, {}, 0
        self.repeat()
        self.is_last = test is None

    def repeat(self) -> None:
        self.wanted, self._missing = {**self.wanted, **self._missing}, {}
        self._number += 1
        self.is_last = self._number == MAX_ROUNDS
        self.start_clock()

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
