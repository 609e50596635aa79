"""Shares cores among the probe's processes. The kernel frees a dead holder's locks, so nothing is ever lost."""

import contextlib
import fcntl
import os
import time

from shmemdoctor.files.locks import try_lock
from shmemdoctor.isolation.patience import pause_after


class Slots:
    """A slot is the right to use a core. It belongs to the process that took it, and not to its forks."""

    def __init__(self, folder: str, count: int) -> None:
        self._file = os.open(os.path.join(folder, "slots"), os.O_RDWR | os.O_CREAT, 0o600)
        self._count = count
        self._held: set[int] = set()

    def take(self) -> int | None:
        for slot in set(range(self._count)) - self._held:
            if try_lock(self._file, slot):
                self._held.add(slot)
                return slot
        return None

    def give_back(self, slot: int) -> None:
        with contextlib.suppress(OSError):  # where there are no locks
            fcntl.lockf(self._file, fcntl.LOCK_UN, 1, slot)
        self._held.remove(slot)

    def close(self) -> None:
        os.close(self._file)


def wait_for_seat(folder: str, count: int) -> int:
    """Returns a descriptor that lets a fork be an examiner. The seat is free when all its copies are closed."""
    started = time.monotonic()
    while True:
        for seat in range(count):
            descriptor = os.open(os.path.join(folder, f"seat-{seat}"), os.O_RDWR | os.O_CREAT, 0o600)
            if try_lock(descriptor):
                return descriptor
            os.close(descriptor)
        time.sleep(pause_after(started))


def leave_seat(descriptor: int) -> None:
    """Frees it at once, whoever has a copy."""
    fcntl.flock(descriptor, fcntl.LOCK_UN)
