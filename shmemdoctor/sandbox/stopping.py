"""Asks the processes of a program to stop, each by the signal at which it cleans up."""

import contextlib
import os
import signal
import threading
import time
from collections.abc import Callable

import psutil

from shmemdoctor.isolation.patience import pause_after
from shmemdoctor.sandbox.linux.status import status_of
from shmemdoctor.sandbox.linux.syscalls import system_call

_STOP = signal.SIGRTMAX - 2
_SECONDS_TO_HEAR = 1.0


def listen() -> None:
    """Lets this Python choose the signal itself. From outside, it always seems to handle SIGTERM."""
    pid = os.getpid()

    def stop(*_: object) -> None:
        if os.getpid() != pid:  # one of this tool's forks, whose end must not pass for a crash of the compiler
            signal.raise_signal(signal.SIGKILL)
        try:
            if not _is_exiting():
                _interrupt()
        finally:
            signal.signal(signal.SIGTERM, lambda *_: None)  # a launcher's own signal would cut the clean-up short
            signal.signal(_STOP, signal.SIG_IGN)  # shows from outside that it has heard

    with contextlib.suppress(ValueError):  # only the main thread can
        signal.signal(_STOP, stop)


def ask_to_stop(living: Callable[[], list[psutil.Process]]) -> None:
    """`living` lists the program's processes, each parent before its children.

    All are paused before any is signalled. Otherwise a parent could see its child end, and go on to its next step.
    Children go on first, so that a worker has heard before its launcher passes a signal on to it.
    """
    depths = _pause(living)
    for pid in depths:
        with contextlib.suppress(OSError):
            _signal(pid)
    for depth in sorted(set(depths.values()), reverse=True):
        generation = [pid for pid in depths if depths[pid] == depth]
        for pid in generation:
            with contextlib.suppress(OSError):
                os.kill(pid, signal.SIGCONT)
        _wait_until_heard(generation)


def _is_exiting() -> bool:
    """Tells whether only `atexit` is left to run, which is the clean-up itself."""
    return not any(thread.is_alive() and not thread.daemon for thread in threading.enumerate())


def _interrupt() -> None:
    for number in (signal.SIGTERM, signal.SIGINT):
        if callable(signal.getsignal(number)):
            signal.raise_signal(number)
            return
    raise KeyboardInterrupt  # a background job starts with SIGINT ignored


def _pause(living: Callable[[], list[psutil.Process]]) -> dict[int, int]:
    """Returns the depth of each process in the tree. It looks again, since one may have started another meanwhile."""
    depths: dict[int, int] = {}
    while found := [process for process in living() if process.pid not in depths]:
        for process in found:
            depths[process.pid] = 1
            with contextlib.suppress(psutil.Error):
                process.suspend()
                depths[process.pid] += depths.get(process.ppid(), 0)
    return depths


def _signal(pid: int) -> None:
    """It gets SIGTERM if it handles that. Otherwise a Python gets SIGINT, which runs its `finally` and `atexit`."""
    handled = _signals(pid, "SigCgt")
    choices = [_STOP, signal.SIGTERM]
    program = os.path.basename(os.path.realpath(f"/proc/{pid}/exe"))
    if program.startswith("python"):  # bash would go on to its next command
        choices.append(signal.SIGINT)
    number = next((number for number in choices if number in handled), signal.SIGTERM)
    if number in _signals(pid, "SigBlk"):
        os.kill(pid, number)
    else:
        # After a pause any thread might take it, and Python's main thread would sleep on.
        system_call("tgkill", pid, pid, number)


def _wait_until_heard(pids: list[int]) -> None:
    started = time.monotonic()
    for pid in pids:
        while _STOP in _signals(pid, "SigCgt") and time.monotonic() < started + _SECONDS_TO_HEAR:
            time.sleep(pause_after(started))


def _signals(pid: int, field: str) -> set[int]:
    """Returns the signals that a process catches, or that its main thread blocks. One that has ended has none."""
    try:
        status = status_of(pid)
    except OSError:
        return set()
    if status["State"] == "Z":
        return set()
    if field not in status:  # gVisor does not say
        return {signal.SIGINT}
    return {number for number in range(1, signal.NSIG) if int(status[field], 16) >> (number - 1) & 1}
