"""Starts and ends the probe's processes."""

import contextlib
import ctypes
import gc
import os
import signal
import sys
import traceback
import warnings
from collections.abc import Callable, Collection

import psutil

_PR_SET_CHILD_SUBREAPER = 36
_OWN_FAULTS = (signal.SIGABRT, signal.SIGSEGV, signal.SIGBUS, signal.SIGILL, signal.SIGFPE, signal.SIGTRAP)
# Taken before any script can replace them.
_fork, _exit = os.fork, os._exit


def fork(body: Callable[[], object]) -> int:
    """Run `body` in a child with a process group of its own. The child never returns into the caller's code."""
    flush_output()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # Python 3.12 warns where there are threads
        pid = _fork()
    if pid:
        with contextlib.suppress(OSError):
            os.setpgid(pid, pid)
        return pid
    status = 1
    try:
        os.setpgid(0, 0)
        gc.freeze()  # what the parent left behind may own a GPU resource, which only the parent can free
        body()
        status = 0
    except BaseException:
        traceback.print_exc()
    finally:
        flush_output()
        _exit(status)


def with_room_for_frames(body: Callable[[], object]) -> None:
    """Python 3.11 keeps frames in chunks of 16 KiB, and maps and unmaps one at each call across a chunk's end.

    Triton's front end and interpreter work deep in the stack, where that can take half of their time. A frame that is
    just too large for 512 KiB gets a chunk of 1 MiB, and leaves the rest of it to all that it calls.
    """

    def call() -> None:
        body()

    call.__code__ = call.__code__.replace(co_stacksize=1 << 16)
    call()


def flush_output() -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):
            stream.flush()


def adopt_orphans() -> None:
    """Make every descendant stay one, even if it detaches or its parent dies, so that it can be ended."""
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def has_ended(pid: int) -> bool:
    try:
        return os.waitpid(pid, os.WNOHANG)[0] != 0
    except ChildProcessError:
        return True


def kill_group(pid: int) -> None:
    with contextlib.suppress(OSError):
        os.killpg(pid, signal.SIGKILL)


def kill_descendants(sparing: Collection[int] = ()) -> None:
    """Kill and reap every child but those named. Orphans become children, so this repeats until none is left."""
    while children := [child for child in psutil.Process().children() if child.pid not in sparing]:
        for child in children:
            with contextlib.suppress(psutil.Error):
                child.kill()
        for child in children:
            with contextlib.suppress(ChildProcessError):
                os.waitpid(child.pid, 0)


def was_killed_from_outside(code: int) -> bool:
    """Such an end, as when memory runs out, says nothing of the work. A shell gives a signal as 128 + its number."""
    number = -code if code < 0 else code - 128
    return 0 < number < signal.NSIG and number not in _OWN_FAULTS


def describe_end(status: int) -> str:
    code = os.waitstatus_to_exitcode(status)
    if code >= 0:
        return f"exited with status {code}"
    with contextlib.suppress(ValueError):
        return f"was killed by {signal.Signals(-code).name}"
    return f"was killed by signal {-code}"
