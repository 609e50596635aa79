"""Looks after the program's processes: the calls that start or signal one, and the request to stop them all."""

import contextlib
import errno
import os
import re
import signal
import stat
import struct
import threading
import time
from collections.abc import Callable, Iterator

import psutil

from shmemdoctor.sandbox.file_calls import has_no_path, place_named_by
from shmemdoctor.sandbox.linux import status_of, system_call
from shmemdoctor.sandbox.policy import ALLOW_NETWORK, RefusedCallError, Witness
from shmemdoctor.sandbox.tracer import Handler, Instead, SystemCall
from shmemdoctor.sandbox.view import FilePlace, LayerView
from shmemdoctor.system.processes import pause_after

ELSEWHERE = (
    *("ssh", "scp", "sftp", "pdsh"),
    *("srun", "sbatch", "salloc", "scancel", "qsub", "qdel", "bsub", "bkill"),
    *("docker", "docker-compose", "podman", "nerdctl", "kubectl"),
)
"""These work on another machine or in a container, where neither the sandbox nor the virtual GPU reaches."""
_SHEBANG = re.compile(rb"#![ \t]*(/\S+)[ \t]*(.*?)[ \t]*(?:\n|$)")
_ENDING = (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGKILL, signal.SIGTERM)
_A_MOMENT = struct.pack("qq", 0, 10_000_000)  # a `struct timespec`
_STOP = signal.SIGRTMAX - 2
_SECONDS_TO_HEAR = 1.0


class ProcessCalls:
    def __init__(self, view: LayerView, witness: Witness, *, allows_network: bool) -> None:
        self._view, self._witness, self._allows_network = view, witness, allows_network

    def handlers(self) -> dict[str, Handler]:
        return {"execve execveat": self._start, "kill rt_sigqueueinfo": self._signal}

    def _signal(self, call: SystemCall) -> Instead | None:
        """A script that stops the server from yesterday, by its name or its pid file, must not really do so."""
        target, number = call.integer("pid"), call.integer("signal")
        targets = list(_targets(target or -os.getpgid(call.process.pid))) if number else []
        if target and not self._allows_network:
            for pid in targets:
                _require_own(pid)
        if number in _ENDING and self._witness.holds_back([pid for pid in targets if pid != call.process.pid]):
            # The tracer cannot wait, since it serves those processes too. So the sender sleeps, and tries again.
            return Instead({"duration": _A_MOMENT, "remainder": 0}, "nanosleep", lambda _: None)
        return None

    def _start(self, call: SystemCall) -> Instead | None:
        if has_no_path(call):
            return None
        given = call.path()
        self._witness.note_use(call.process.pid, given)
        place = place_named_by(call, self._view)
        if place.kind == stat.S_IFREG and os.access(place.host, os.X_OK):
            name = os.path.basename(given)
            if name in ELSEWHERE and not self._allows_network:
                message = f"{name} was not started, since it works outside the sandbox"
                advice = "run shmemdoctor there, or pass --allow-network"
                raise RefusedCallError("child-process", message, advice, errno.EPERM)
            if script := self._as_script(call, place):
                return script
        return Instead({"path": place.host + place.ending}) if place.is_diverted else None

    def _as_script(self, call: SystemCall, place: FilePlace) -> Instead | None:
        """The kernel would look for the interpreter on the real disk, and give it the script's path in the layer."""
        if not os.access(place.host, os.R_OK):
            return None
        with open(place.host, "rb") as file:
            line = _SHEBANG.match(file.read(256))
        if line is None:
            return None
        words = [os.fsdecode(word) for word in line.groups() if word]
        interpreter = self._view.find(words[0], follow=True)
        if not (place.is_diverted or interpreter.is_diverted):
            return None
        script = call.path() if call.name == "execve" else place.path
        own = list(_addresses(call, call.arguments["words"]))
        return Instead({"path": interpreter.host, "words": [*words, script, *own[1:]]})


def _addresses(call: SystemCall, array: int) -> Iterator[int]:
    while array and (address := struct.unpack("Q", call.process.read(array, 8))[0]):
        yield address
        array += 8


def _targets(target: int) -> Iterator[int]:
    """A negative number names a group, and -1 every process."""
    for pid in [target] if target > 0 else psutil.pids():
        with contextlib.suppress(ProcessLookupError):
            if target > 0 or target == -1 or os.getpgid(pid) == -target:
                yield pid


def _require_own(pid: int) -> None:
    """A process that has ended is no longer traced, and a signal does nothing to it."""
    with contextlib.suppress(psutil.Error, ProcessLookupError, FileNotFoundError):
        status = status_of(pid)
        if status.get("TracerPid") != str(os.getpid()) and status["State"] not in ("Z", "X"):
            message = f"a signal to {psutil.Process(pid).name()} was refused, since the program did not start it"
            raise RefusedCallError("refused-signal", message, ALLOW_NETWORK, errno.EPERM)


def listen() -> None:
    """Lets this Python choose the signal itself. From outside, it always seems to handle SIGTERM."""
    pid = os.getpid()

    def stop(*_: object) -> None:
        if os.getpid() != pid:  # one of this tool's forks, whose end must not pass for a crash of the compiler
            signal.raise_signal(signal.SIGKILL)
        try:
            # With no such thread only `atexit` is left to run, which is the clean-up itself.
            if any(thread.is_alive() and not thread.daemon for thread in threading.enumerate()):
                _interrupt()
        finally:
            signal.signal(signal.SIGTERM, lambda *_: None)  # a launcher's own signal would cut the clean-up short
            signal.signal(_STOP, signal.SIG_IGN)  # shows from outside that it has heard

    with contextlib.suppress(ValueError):  # only the main thread can
        signal.signal(_STOP, stop)


def ask_to_stop(living: Callable[[], list[psutil.Process]]) -> None:
    """Sends each process the signal at which it cleans up. `living` lists each parent before its children.

    All are paused before any is signalled. Otherwise a parent could see its child end, and go on to its next step.
    Children go on first, so that a worker has heard before its launcher passes a signal on to it.
    """
    depths = _pause(living)
    for pid in depths:
        with contextlib.suppress(OSError):
            _send_stop(pid)
    for depth in sorted(set(depths.values()), reverse=True):
        generation = [pid for pid in depths if depths[pid] == depth]
        for pid in generation:
            with contextlib.suppress(OSError):
                os.kill(pid, signal.SIGCONT)
        _wait_until_heard(generation)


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


def _send_stop(pid: int) -> None:
    """A process gets SIGTERM if it handles that. Otherwise a Python gets SIGINT, which runs its clean-up."""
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
