"""Reads and writes the registers of a thread that has stopped at a system call, on x86-64 and on Arm."""

import ctypes
import struct
from collections.abc import Sequence
from typing import Any

from shmemdoctor.sandbox.linux.syscalls import IS_ARM, system_call

_GET, _SET = 0x4204, 0x4205
_GENERAL, _ARM_CALL_NUMBER = 1, 0x404
# These are places in `struct user_regs_struct`.
if IS_ARM:
    _COUNT, _NUMBER, _RESULT, _COUNTER, _ARGUMENTS, _INSTRUCTION_BYTES = 34, 8, 0, 32, (0, 1, 2, 3, 4, 5), 4
else:
    _COUNT, _NUMBER, _RESULT, _COUNTER, _ARGUMENTS, _INSTRUCTION_BYTES = 27, 15, 10, 16, (14, 13, 12, 7, 9, 8), 2
_Words = ctypes.c_int64 * _COUNT
_NO_CALL = -1


class Registers:
    """Holds the values as they were read. Each method that sets some starts from those."""

    def __init__(self, thread: int) -> None:
        self._thread, self._words = thread, _Words()
        self._transfer(_GET, _GENERAL, self._words)

    @property
    def number(self) -> int:
        return int(self._words[_NUMBER])

    @property
    def arguments(self) -> list[int]:
        return [self._words[place] for place in _ARGUMENTS]

    @property
    def result(self) -> int:
        return int(self._words[_RESULT])

    def skip(self, result: int) -> None:
        """Answers the call without making it."""
        self._begin(_NO_CALL, {_RESULT: result})

    def replace(self, number: int, arguments: Sequence[int]) -> None:
        self._begin(number, dict(zip(_ARGUMENTS, arguments, strict=True)))

    def finish(self, result: int) -> None:
        """Ends a call that was replaced. The program counts on finding its arguments as it left them."""
        self._store({_RESULT: result})

    def repeat(self) -> None:
        """Ends a call that was replaced, so that the thread makes its own call once more."""
        back = {_COUNTER: self._words[_COUNTER] - _INSTRUCTION_BYTES}
        self._store(back if IS_ARM else {**back, _RESULT: self.number})  # x86 has the number where the result goes

    def _begin(self, number: int, changes: dict[int, int]) -> None:
        if IS_ARM:
            self._transfer(_SET, _ARM_CALL_NUMBER, (ctypes.c_int * 1)(number))
        self._store(changes if IS_ARM else {**changes, _NUMBER: number})

    def _store(self, changes: dict[int, int]) -> None:
        words = _Words.from_buffer_copy(self._words)
        for place, value in changes.items():
            words[place] = value
        self._transfer(_SET, _GENERAL, words)

    def _transfer(self, request: int, kind: int, values: "ctypes.Array[Any]") -> None:
        vector = struct.pack("PN", ctypes.addressof(values), ctypes.sizeof(values))
        system_call("ptrace", request, self._thread, kind, vector)
