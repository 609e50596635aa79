"""Describes a system call that the tracer has stopped, and what a handler can make of it."""

import ctypes
import errno
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from shmemdoctor.sandbox.policy import os_error

_LONGEST_PATH = 4096


class Process:
    """Gives access to the memory that some threads share, until they start another program."""

    def __init__(self, pid: int, thread: int) -> None:
        self.pid = pid
        self.buffers: list[int] = []
        """The tracer has mapped these in the process, for new arguments. They are free now."""
        self._memory = open(f"/proc/{thread}/mem", "r+b", buffering=0)  # noqa: SIM115

    def read(self, address: int, size: int) -> bytes:
        """The result is shorter if it runs into memory that is not mapped."""
        try:
            return os.pread(self._memory.fileno(), size, address)
        except OSError:
            raise os_error(errno.EFAULT) from None

    def write(self, address: int, data: bytes) -> None:
        os.pwrite(self._memory.fileno(), data, address)

    def close(self) -> None:
        self._memory.close()


class Call(NamedTuple):
    name: str
    arguments: list[int]
    thread: int
    process: Process

    def integer(self, index: int) -> int:
        """Returns an argument of type `int`, whose register may hold anything in its upper half."""
        return ctypes.c_int(self.arguments[index]).value

    def text(self, index: int) -> str:
        text, end, _ = self.process.read(self.arguments[index], _LONGEST_PATH).partition(b"\0")
        if not end:
            raise os_error(errno.ENAMETOOLONG)
        return os.fsdecode(text)

    def descriptor(self, index: int) -> str:
        """Returns the link in /proc to what an argument has open."""
        return f"/proc/{self.thread}/fd/{self.integer(index)}"


Argument = int | str | bytes | list[int | str | bytes]
"""A number is passed as it is, and the others by their address. A list becomes an array that ends with NULL."""


@dataclass(frozen=True)
class Instead:
    """The thread makes its call with some other arguments, by their index."""

    arguments: Mapping[int, Argument] = field(default_factory=dict)
    name: str | None = None
    """It makes this call, and not its own."""
    then: Callable[[int], int | None] = lambda result: result
    """This turns the kernel's result into the program's. None has the thread make its own call again."""


Handler = Callable[[Call], Instead | int | None]
"""A number answers the call, an OSError fails it, and None lets it pass."""
