"""Moves an examiner out of the way once it has its verdict, so that the program and later launches go first.

An examiner is a fork of the program, so there can only be so many. The program takes a seat for each. One that goes on
to remedies gives its seat back for a place on the bench, and only a few of those on the bench search at once.
"""

import os

from shmemdoctor.examination.context import Context
from shmemdoctor.model import Launch
from shmemdoctor.system.digests import digest
from shmemdoctor.system.locks import lock_byte, unlock
from shmemdoctor.system.slots import Purpose, wait_for_seat

_BENCH_PLACES = 16  # for each job, which has a GiB: an examiner that waits holds some tens of MiB of its own
_DOOR = 0


class Turns:
    def __init__(self, context: Context, launch: Launch, seat: int) -> None:
        self._plan, self._seat = context.plan, seat
        self._key = context.channel.task, launch.identity.outline
        self._locks: int | None = None

    def wait(self, purpose: Purpose) -> None:
        folder, jobs = self._plan.folder, self._plan.jobs
        if self._locks is None:
            wait_for_seat(folder, _BENCH_PLACES * jobs, "bench")
            unlock(self._seat)
        else:
            os.close(self._locks)  # which ends the turn before
        self._locks = os.open(os.path.join(folder, "turns"), os.O_RDWR | os.O_CREAT, 0o600)
        # A program that starts again makes the launch again. Its second examiner then finds the work in the cache.
        lock_byte(self._locks, 1 + int(digest(repr((self._key, purpose)))[:12], 16))
        if purpose == "search":
            lock_byte(self._locks, _DOOR)  # only the first in the queue keeps looking
            wait_for_seat(folder, jobs + 1, "search")
            unlock(self._locks, _DOOR)
