"""Stops an interpreted kernel that leaves its tensors, or that cannot finish in time."""

import functools
import time
from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np

from shmemdoctor.languages.interface import InterpreterError, OutOfBoundsError
from shmemdoctor.languages.triton.interpreter import patched

_SAMPLE_SECONDS = 1.5


class Observer(Protocol):
    def program_starts(self) -> None: ...

    def accessed(self, addresses: Any, width: int, *, writes: bool) -> None: ...


class Guards:
    def __init__(self) -> None:
        patched.before_access(self._check_access)
        patched.before_program(self._check_time)

    def watch(self, storages: Sequence[Any], programs: int, seconds: float, observer: Observer | None) -> None:
        self._observer = observer
        extents = sorted((storage.data_ptr(), storage.data_ptr() + storage.nbytes()) for storage in storages)
        self._starts = np.array([0, *(start for start, _ in extents)], dtype=np.uint64)
        self._ends = np.maximum.accumulate(np.array([0, *(end for _, end in extents)], dtype=np.uint64))
        self._programs, self._done = programs, 0
        self._started, self._seconds = time.monotonic(), seconds

    def _check_access(self, addresses: Any, width: int, verb: str) -> None:
        if time.monotonic() - self._started > self._seconds:
            raise self._too_slow()
        if addresses.size:
            self._check_bounds(addresses, width, verb)
        if self._observer:
            self._observer.accessed(addresses, width, writes=verb == "writes")

    def _check_bounds(self, addresses: Any, width: int, verb: str) -> None:
        low, high = addresses.min(), addresses.max()
        if int(high) + width <= int(self._ends[np.searchsorted(self._starts, low, side="right") - 1]):
            return
        ends = self._ends[np.searchsorted(self._starts, addresses, side="right") - 1]
        if np.any((addresses >= ends) | (addresses + np.uint64(width) > ends)):
            raise OutOfBoundsError(f"{verb} out of bounds")

    def _check_time(self) -> None:
        elapsed = time.monotonic() - self._started
        if elapsed > _SAMPLE_SECONDS and self._done > 1 and elapsed / self._done * self._programs > 2 * self._seconds:
            raise self._too_slow()
        self._done += 1
        if self._observer:
            self._observer.program_starts()

    def _too_slow(self) -> InterpreterError:
        return InterpreterError(f"it takes more than {self._seconds:g} s on the CPU interpreter")


guards = functools.cache(Guards)
