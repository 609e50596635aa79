"""Starts, finds and ends the probe's processes."""

import contextlib
import ctypes
import gc
import os
import signal
import stat
import sys
import threading
import time
import traceback
import warnings
from collections import defaultdict
from collections.abc import Callable, Collection

_strangers: set[tuple[int, int]] = set()
"""These can never become descendants, of this process or of its forks. The inode tells a pid from its next use."""
_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
_OWN_FAULTS = (signal.SIGABRT, signal.SIGSEGV, signal.SIGBUS, signal.SIGILL, signal.SIGFPE, signal.SIGTRAP)
# Taken before any script can replace them.
_fork, _exit = os.fork, os._exit
_thread = threading.local()
_SHORTEST, _LONGEST, _SHARE = 0.005, 0.05, 0.05


def by_child() -> dict[int, list[int]]:
    """Returns each child of this process, with itself and all its descendants. Known strangers are not read again."""
    with os.scandir("/proc") as entries:
        inodes = {int(entry.name): entry.inode() for entry in entries if entry.name.isdecimal()}
    _strangers.intersection_update(inodes.items())
    children: defaultdict[int, list[int]] = defaultdict(list)
    for pid, _ in inodes.items() - _strangers:
        with contextlib.suppress(OSError, IndexError), open(f"/proc/{pid}/stat", "rb") as status:
            children[int(status.read().rpartition(b")")[2].split()[1])].append(pid)
    found = {child: _family(child, children) for child in sorted(children.pop(os.getpid(), ()))}
    # One whose parent has ended just now is in no family, and is read again next time.
    for root in (0, *(pid for pid, _ in _strangers)):
        _strangers.update((pid, inodes[pid]) for pid in _family(root, children)[1:])
    return found


def _family(root: int, children: dict[int, list[int]]) -> list[int]:
    family = [root]
    for pid in family:
        family += children.pop(pid, ())
    return family


def fork(body: Callable[[], object]) -> int:
    """Run `body` in a child with a process group of its own. The child never returns into the caller's code."""
    flush_output()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # Python 3.12 warns where there are threads
        _thread.is_forking = True
        try:
            pid = _fork()
        finally:
            _thread.is_forking = False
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


def is_forking() -> bool:
    """Tells a handler that runs at a fork whether the fork is this tool's own."""
    return bool(vars(_thread).get("is_forking"))


def fork_apart(body: Callable[[], object], tell: Callable[[int], object], log: str) -> None:
    """Runs `body` in a process that the program cannot wait for or end, and that holds none of its pipes open."""

    def detach() -> None:
        _let_go(log)
        reader, writer = os.pipe()

        def once_apart() -> None:
            os.close(writer)
            os.read(reader, 1)  # until the process in between has ended, this one counts as part of the program
            os.close(reader)
            body()

        tell(fork(once_apart))

    run_in_fork(detach)


def run_in_fork(body: Callable[[], object]) -> None:
    """Waits for it. If the wait is interrupted, the fork is ended."""
    pid = fork(lambda: with_room_for_frames(body))
    try:
        with contextlib.suppress(ChildProcessError):  # the program may ignore SIGCHLD
            os.waitpid(pid, 0)
    except BaseException:
        kill_group(pid)
        raise


def _let_go(log: str) -> None:
    """Sends a fork's output to the log, and frees the pipes and sockets that it has inherited."""
    spare = os.open(log, os.O_WRONLY | os.O_APPEND | os.O_CREAT)
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        with contextlib.suppress(OSError):
            if descriptor < 3 or stat.S_IFMT(os.fstat(descriptor).st_mode) in (stat.S_IFIFO, stat.S_IFSOCK):
                os.dup2(spare, descriptor)  # not closed, since the program's objects still hold the number
    sys.stdout = sys.stderr = open(spare, "w", buffering=1)  # noqa: SIM115


def end_with_parent() -> None:
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)


def with_room_for_frames(body: Callable[[], object]) -> None:
    """Python 3.11 keeps frames in chunks of 16 KiB, and maps and unmaps one at each call across a chunk's end.

    Triton's front end and interpreter work deep in the stack, where that can take most of their time: a safety proof
    took 58 s without this, and 15 s with it. A frame that is just too large for 512 KiB gets a chunk of 1 MiB, and
    leaves the rest of it to all that it calls.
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


def kill_descendants(sparing: Callable[[], Collection[int]] = tuple) -> None:
    """Kill and reap every child but those named. Orphans become children, so this repeats until none is left."""
    while children := [child for child in by_child() if child not in sparing()]:
        for child in children:
            with contextlib.suppress(OSError):
                os.kill(child, signal.SIGKILL)
        for child in children:
            with contextlib.suppress(ChildProcessError):
                os.waitpid(child, 0)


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


def pause_after(started: float) -> float:
    """Returns the seconds to sleep, in a wait that began at this `time.monotonic()`.

    Each waking costs time that a compiler could use, so a long wait is checked less often.
    """
    return min(_LONGEST, max(_SHORTEST, (time.monotonic() - started) * _SHARE))
