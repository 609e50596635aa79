"""Tells the examiners of a run whether one of its launches fails, which settles the run's verdict."""

import contextlib
import fcntl
import functools
import os
import time
from collections.abc import Callable
from pathlib import Path

from shmemdoctor.isolation.patience import pause_after


class Outlook:
    """A process that may yet find a failure holds a shared lock, which ends with it and is not passed to its forks."""

    def __init__(self, folder: Path) -> None:
        self._failure, self._trial, self._path = folder / "failure", folder / "trial", folder / "outlook"

    @functools.cached_property
    def _lock(self) -> int:
        return os.open(self._path, os.O_RDWR | os.O_CREAT, 0o600)

    def keep_open(self) -> None:
        fcntl.lockf(self._lock, fcntl.LOCK_SH)

    def note_trial(self) -> None:
        """The script only tries a launch, so from here on a failure may be one that it gets past."""
        self._trial.touch()

    def note_failure(self) -> None:
        if not self._trial.exists():
            self._failure.touch()

    @property
    def has_failure(self) -> bool:
        return self._failure.exists()

    def wait(self, heartbeat: Callable[[], object]) -> None:
        """Waits until there is a failure, or no other process can find one."""
        fcntl.lockf(self._lock, fcntl.LOCK_UN)
        started = time.monotonic()
        while not self.has_failure and self._is_open():
            heartbeat()
            time.sleep(pause_after(started))

    def _is_open(self) -> bool:
        with contextlib.suppress(OSError):
            fcntl.lockf(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            fcntl.lockf(self._lock, fcntl.LOCK_UN)
            return False
        return True
