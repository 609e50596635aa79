"""Follows a process and all that it starts, and asks a handler about each system call that the filter stops."""

import contextlib
import ctypes
import errno
import mmap
import os
import signal
import struct
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from shmemdoctor.sandbox.linux import AT_FDCWD, NUMBERS, PARAMETERS, Registers, status_of, system_call
from shmemdoctor.sandbox.policy import RefusedCallError, Witness, os_error

_LONGEST_PATH = 4096
_CONTINUE, _TO_END_OF_CALL, _SEIZE, _LISTEN = 7, 24, 0x4206, 0x4208
_EXEC, _SECCOMP, _STOP = 4, 7, 128
_MARK_CALLS, _FOLLOW_CHILDREN, _KILL_AT_EXIT = 0x1, 0xE, 0x100000
_OPTIONS = _MARK_CALLS | _FOLLOW_CHILDREN | 1 << _EXEC | 1 << _SECCOMP | _KILL_AT_EXIT
_AT_CALL = signal.SIGTRAP | 0x80
_SUSPENDING = (signal.SIGSTOP, signal.SIGTSTP, signal.SIGTTIN, signal.SIGTTOU)
_THREADS_TOO = 0x40000000
_BUFFER_BYTES = 1 << 20
_SECONDS_TO_POLL = 0.001
_NAMES = {number: name for name, number in NUMBERS.items()}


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


class SystemCall(NamedTuple):
    """Describes a system call that the tracer has stopped. Its arguments are named in `linux.PARAMETERS`."""

    name: str
    arguments: dict[str, int]
    thread: int
    process: Process

    def integer(self, parameter: str) -> int:
        """Returns an argument of type `int`, whose register may hold anything in its upper half."""
        return ctypes.c_int(self.arguments[parameter]).value

    def path(self) -> str:
        text, end, _ = self.process.read(self.arguments["path"], _LONGEST_PATH).partition(b"\0")
        if not end:
            raise os_error(errno.ENAMETOOLONG)
        return os.fsdecode(text)

    def descriptor_link(self) -> str:
        """Returns the link in /proc to what the call's descriptor has open. With none, that is the working folder."""
        if "descriptor" not in self.arguments or self.integer("descriptor") == AT_FDCWD:
            return f"/proc/{self.thread}/cwd"
        return f"/proc/{self.thread}/fd/{self.integer('descriptor')}"

    def fill_buffer(self, data: bytes) -> int:
        """Gives the program this as the call's output, and returns its size."""
        self.process.write(self.arguments["buffer"], data)
        return len(data)


Argument = int | str | bytes | list[int | str | bytes]
"""A number is passed as it is, and the others by their address. A list becomes an array that ends with NULL."""


@dataclass(frozen=True)
class Instead:
    """The thread makes its call with some other arguments, by their names."""

    arguments: Mapping[str, Argument] = field(default_factory=dict)
    name: str | None = None
    """It makes this call, and not its own."""
    then: Callable[[int], int | None] = lambda result: result
    """This turns the kernel's result into the program's. None has the thread make its own call again."""


Handler = Callable[[SystemCall], Instead | int | None]
"""A number answers the call, an OSError fails it, and None lets it pass. One key of a table may name several."""


@dataclass
class _Replaced:
    """Describes a call that a thread is making in place of its own."""

    registers: Registers
    instead: Instead
    buffer: int | None
    has_begun: bool


class CallTracer:
    def __init__(self, handlers: Mapping[str, Handler], witness: Witness) -> None:
        self._handlers, self._witness = handlers, witness
        self._processes: dict[int, Process] = {}
        self._process_of: dict[int, Process] = {}
        self._replaced: dict[int, _Replaced] = {}
        self._stops_before_calls: bool | None = None
        """gVisor, and Linux before 4.8, stop once more between the filter and the call. The first call shows that."""

    def attach(self, pid: int) -> None:
        """The kernel kills all that is traced when the tracer ends, however it ends."""
        system_call("ptrace", _SEIZE, pid, 0, _OPTIONS)

    def run(self) -> None:
        """Returns when no traced thread is left."""
        while True:
            try:
                thread, status = _next_stop()
            except ChildProcessError:
                return
            if not os.WIFSTOPPED(status):
                self._forget(thread)
                continue
            with contextlib.suppress(ProcessLookupError):  # it may be killed at any time
                self._resume(thread, status >> 16, os.WSTOPSIG(status))

    def _resume(self, thread: int, event: int, number: int) -> None:
        signal_to_deliver = 0
        if event == _SECCOMP:
            self._begin_call(thread)
        elif event == _EXEC:
            self._forget(thread)
        elif event == _STOP and number in _SUSPENDING:
            system_call("ptrace", _LISTEN, thread, 0, 0)
            return
        elif number == _AT_CALL:
            self._end_call(thread)
        elif not event:
            signal_to_deliver = number
        request = _TO_END_OF_CALL if thread in self._replaced else _CONTINUE
        system_call("ptrace", request, thread, 0, signal_to_deliver)

    def _begin_call(self, thread: int) -> None:
        registers = Registers(thread)
        try:
            name = _NAMES[registers.number]
            arguments = dict(zip(PARAMETERS[name], registers.arguments, strict=False))
            call = SystemCall(name, arguments, thread, self._process(thread))
            decision = self._handlers[name](call)
            if isinstance(decision, Instead):
                self._replace(call, registers, decision)
            elif decision is not None:
                registers.skip(decision)
        except Exception as error:
            registers.skip(self._failure(error))

    def _replace(self, call: SystemCall, registers: Registers, instead: Instead) -> None:
        needs_buffer = not all(isinstance(one, int) for one in instead.arguments.values())
        if needs_buffer and not call.process.buffers:
            self._replace(call, registers, _mapping_a_buffer(call.process))
            return
        buffer = call.process.buffers.pop() if needs_buffer else None
        name, words, data = instead.name or call.name, list(registers.arguments), bytearray()
        for parameter, argument in instead.arguments.items():
            words[PARAMETERS[name].index(parameter)] = _pack(argument, data, buffer or 0)
        if buffer:
            call.process.write(buffer, bytes(data))
        registers.replace(NUMBERS[name], words)
        self._replaced[call.thread] = _Replaced(registers, instead, buffer, not self._stops_before_calls)

    def _end_call(self, thread: int) -> None:
        replaced, result = self._replaced[thread], Registers(thread).result
        if self._stops_before_calls is None:
            self._stops_before_calls = result < 0  # the first call cannot fail, so it has not been made yet
            replaced.has_begun = not self._stops_before_calls
        if not replaced.has_begun:
            replaced.has_begun = True
            return
        del self._replaced[thread]
        if replaced.buffer:
            self._process_of[thread].buffers.append(replaced.buffer)
        try:
            answer = replaced.instead.then(result)
        except Exception as error:
            answer = self._failure(error)
        if answer is None:
            replaced.registers.repeat()
        else:
            replaced.registers.finish(answer)

    def _failure(self, error: Exception) -> int:
        """Returns the result with which the call fails."""
        if isinstance(error, RefusedCallError):
            self._witness.gap(*error.gap)
        if isinstance(error, OSError) and error.errno:
            return -error.errno
        self._witness.gap("tool-fault", f"the sandbox failed with {error!r:.300}", "please report this")
        return -errno.EIO

    def _process(self, thread: int) -> Process:
        if thread not in self._process_of:
            pid = int(status_of(thread)["Tgid"])
            if pid not in self._processes:
                self._processes[pid] = Process(pid, thread)
            self._process_of[thread] = self._processes[pid]
        return self._process_of[thread]

    def _forget(self, thread: int) -> None:
        """The thread has ended or started another program. For a process's first thread, that ends all the others."""
        gone = [thread]
        if process := self._processes.pop(thread, None):
            process.close()
            gone += [other for other, its in self._process_of.items() if its is process]
        for one in gone:
            self._process_of.pop(one, None)
            self._replaced.pop(one, None)


def _next_stop() -> tuple[int, int]:
    """Calls come in bursts, and waking a core takes longer than handling one. So this polls before it sleeps."""
    deadline = time.monotonic() + _SECONDS_TO_POLL
    while time.monotonic() < deadline:
        thread, status = os.waitpid(-1, _THREADS_TOO | os.WNOHANG)
        if thread:
            return thread, status
        os.sched_yield()
    return os.waitpid(-1, _THREADS_TOO)


def _mapping_a_buffer(process: Process) -> Instead:
    """The stack is no place for new arguments, since some languages leave no room below it."""

    def keep(address: int) -> int | None:
        if address < 0:
            return address
        process.buffers.append(address)
        return None

    arguments = (0, _BUFFER_BYTES, mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1, 0)
    return Instead(dict(zip(PARAMETERS["mmap"], arguments, strict=True)), "mmap", keep)


def _pack(argument: Argument, data: bytearray, start: int) -> int:
    """Appends an argument to `data`, which will lie at `start`, and returns what goes in its register."""
    if isinstance(argument, int):
        return argument
    if isinstance(argument, list):
        addresses = [_pack(one, data, start) for one in argument]
        argument = struct.pack(f"{len(addresses) + 1}Q", *addresses, 0)
    address = start + len(data)
    data += os.fsencode(argument) + bytes(8 - len(os.fsencode(argument)) % 8)
    return address
