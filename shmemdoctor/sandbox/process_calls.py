"""Handles the system calls that start a program or send a signal."""

import contextlib
import errno
import os
import re
import stat
import struct
from collections.abc import Iterator
from functools import partial

import psutil

from shmemdoctor.sandbox.disk.paths import PATH, PathArgument, at
from shmemdoctor.sandbox.disk.view import Place, View
from shmemdoctor.sandbox.linux.status import status_of
from shmemdoctor.sandbox.linux.tracee import Call, Handler, Instead
from shmemdoctor.sandbox.policy import ALLOW_NETWORK, RefusedError

ELSEWHERE = (
    *("ssh", "scp", "sftp", "pdsh"),
    *("srun", "sbatch", "salloc", "scancel", "qsub", "qdel", "bsub", "bkill"),
    *("docker", "docker-compose", "podman", "nerdctl", "kubectl"),
)
"""These work on another machine or in a container, where neither the sandbox nor the virtual GPU reaches."""
_SHEBANG = re.compile(rb"#![ \t]*(/\S+)[ \t]*(.*?)[ \t]*(?:\n|$)")


class ProcessCalls:
    def __init__(self, view: View, *, allows_network: bool) -> None:
        self._view, self._allows_network = view, allows_network

    def handlers(self) -> dict[str, Handler]:
        starting: dict[str, Handler] = {"execve": partial(self._start, PATH), "execveat": partial(self._start, at(4))}
        return starting if self._allows_network else {**starting, "kill": _signal, "rt_sigqueueinfo": _signal}

    def _start(self, path: PathArgument, call: Call) -> Instead | None:
        if path.is_descriptor(call):
            return None
        place, given = path.place(call, self._view), call.text(path.index)
        if place.kind == stat.S_IFREG and os.access(place.host, os.X_OK):
            name = os.path.basename(given)
            if name in ELSEWHERE and not self._allows_network:
                message = f"{name} was not started, since it works outside the sandbox"
                raise RefusedError(
                    "child-process", message, "run shmemdoctor there, or pass --allow-network", errno.EPERM
                )
            if script := self._as_script(path, call, place):
                return script
        return Instead({path.index: place.host + place.ending}) if place.is_diverted else None

    def _as_script(self, path: PathArgument, call: Call, place: Place) -> Instead | None:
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
        script = call.text(path.index) if path.folder is None else place.path
        own = list(_addresses(call, call.arguments[path.index + 1]))
        return Instead({path.index: interpreter.host, path.index + 1: [*words, script, *own[1:]]})


def _addresses(call: Call, array: int) -> Iterator[int]:
    while array and (address := struct.unpack("Q", call.process.read(array, 8))[0]):
        yield address
        array += 8


def _signal(call: Call) -> None:
    """A script that stops the server from yesterday, by its name or its pid file, must not really do so."""
    target, number = call.integer(0), call.integer(1)
    if number == 0 or target == 0:
        return
    for pid in [target] if target > 0 else psutil.pids():
        with contextlib.suppress(psutil.Error, ProcessLookupError, FileNotFoundError):
            if (target > 0 or target == -1 or os.getpgid(pid) == -target) and _is_foreign(pid):
                message = f"a signal to {psutil.Process(pid).name()} was refused, since the program did not start it"
                raise RefusedError("refused-signal", message, ALLOW_NETWORK, errno.EPERM)


def _is_foreign(pid: int) -> bool:
    """A process that has ended is no longer traced, and a signal does nothing to it."""
    status = status_of(pid)
    return status.get("TracerPid") != str(os.getpid()) and status["State"] not in ("Z", "X")
