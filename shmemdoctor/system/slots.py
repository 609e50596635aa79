"""Shares out the cores, and the seats of the examiners.

All the processes of a probe share its cores through locks. The kernel frees a dead holder's, so none is ever lost.
A search for edits has only the cores that no verdict or heal wants: its work is ended for theirs, and done again later.
"""

import contextlib
import math
import os
import time
from typing import Literal

from shmemdoctor.system.locks import is_locked, lock_byte, try_lock, unlock
from shmemdoctor.system.processes import pause_after

Purpose = Literal["verdict", "heal", "search"]
_SECONDS_TO_GIVE_WAY = 0.15  # most measurements end by themselves in this time
_SECONDS_AWAY = 1.0  # the work that a search gave way to is mostly followed by more


class Slots:
    """A slot is the right to use a core. It belongs to the process that took it, and not to its forks.

    Heals can take minutes, so while they hold every slot there is a spare one for verdicts.
    """

    def __init__(self, folder: str, count: int, purpose: Purpose) -> None:
        self._file = os.open(os.path.join(folder, "slots"), os.O_RDWR | os.O_CREAT, 0o600)
        self._count, self._purpose = count, purpose
        self._held: set[int] = set()
        # After the bytes of the slots, one says that a verdict or a heal waits, and one for each slot that it heals.
        self._waiting, self._healing = count + 1, count + 2
        self._unwanted_at, self._gave_way_at = time.monotonic(), -math.inf

    def take(self) -> int | None:
        if self._purpose == "search" and (time.monotonic() < self._gave_way_at + _SECONDS_AWAY or self._is_wanted()):
            return None
        for slot in set(range(self._count + self._has_spare())) - self._held:
            if try_lock(self._file, slot):
                self._held.add(slot)
                if self._purpose == "heal":
                    lock_byte(self._file, self._healing + slot)
                return slot
        return None

    def give_back(self, slot: int) -> None:
        with contextlib.suppress(OSError):  # where there are no locks
            unlock(self._file, self._healing + slot)
            unlock(self._file, slot)
        self._held.remove(slot)

    def tell_need(self, *, wants_more: bool) -> None:
        with contextlib.suppress(OSError):
            if wants_more and self._purpose != "search":
                lock_byte(self._file, self._waiting, shared=True)
            else:
                unlock(self._file, self._waiting)

    def must_give_way(self) -> bool:
        """Tells a search when to give up one of its slots."""
        now = time.monotonic()
        if self._purpose != "search" or not self._held or not self._is_wanted():
            self._unwanted_at = now
        if now < self._unwanted_at + _SECONDS_TO_GIVE_WAY:
            return False
        self._unwanted_at = self._gave_way_at = now
        return True

    def close(self) -> None:
        os.close(self._file)

    def _is_wanted(self) -> bool:
        return is_locked(self._file, self._waiting)

    def _has_spare(self) -> bool:
        are_healing = (is_locked(self._file, self._healing + slot) for slot in range(self._count))
        return self._purpose == "verdict" and self._count > 1 and all(are_healing)


def wait_for_seat(folder: str, count: int, row: str = "seat") -> int:
    """Returns a descriptor that lets a fork be an examiner. It is free once unlocked, or when all copies are closed."""
    started = time.monotonic()
    while True:
        for seat in range(count):
            descriptor = os.open(os.path.join(folder, f"{row}-{seat}"), os.O_RDWR | os.O_CREAT, 0o600)
            if try_lock(descriptor):
                return descriptor
            os.close(descriptor)
        time.sleep(pause_after(started))
