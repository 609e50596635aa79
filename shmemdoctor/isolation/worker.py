"""A worker is a fork that does work which may crash, hang or eat memory, and is thrown away when it does."""

import contextlib
import functools
import io
import os
import pickle
import signal
import subprocess
import tempfile
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass, replace
from multiprocessing.connection import Pipe
from typing import Any, Generic, Literal, TypeVar

import psutil

from shmemdoctor.hooks.monkeypatches import Monkeypatches
from shmemdoctor.isolation import processes

T = TypeVar("T")

MEMORY_LIMIT = 4 << 30
_OUTPUT_KEPT = 1 << 20
_MEMORY_POLL = 0.2
_PLAIN = (type(None), bool, int, float, str, bytes, tuple, list, dict, functools.partial)


@dataclass(frozen=True)
class Outcome(Generic[T]):
    value: T | None = None
    end: Literal["returned", "crash", "timeout", "memory", "fault"] = "returned"
    detail: str = ""
    output: str = ""
    """This is what the child wrote to its standard output and error."""
    seconds: float = 0
    """The work took this much processor time, which does not depend on how busy the machine is."""


class Parcel(pickle.Pickler):
    """Packs work for a running child. Plain data is copied; any other object, it must have inherited."""

    def __init__(self, work: Callable[[], object], copied_ids: set[int]) -> None:
        buffer = io.BytesIO()
        super().__init__(buffer)
        self.objects: dict[int, object] = {}
        self._copied_ids = copied_ids
        self.dump(work)
        self.data = buffer.getvalue()

    def persistent_id(self, obj: Any) -> int | None:
        if type(obj) in _PLAIN or id(obj) in self._copied_ids:
            return None
        self.objects[id(obj)] = obj
        return id(obj)


class _Unpacker(pickle.Unpickler):
    def __init__(self, data: bytes, inherited: dict[int, object]) -> None:
        super().__init__(io.BytesIO(data))
        self._inherited = inherited

    def persistent_load(self, pid: Any) -> object:
        return self._inherited[pid]


class _ToolKilled(BaseException):
    """It is no Exception, which a compiler would catch and report as an error of the kernel."""


def _wait_for_tool(wait: Callable[..., int], process: Any, *arguments: Any, **options: Any) -> int:
    code = wait(process, *arguments, **options)
    if processes.was_killed_from_outside(code):
        tool = os.fsdecode(process.args[0] if isinstance(process.args, (list, tuple)) else process.args).split()[0]
        raise _ToolKilled(f"was stopped, because {os.path.basename(tool)} was killed from outside")
    return code


def _private_memory(process: psutil.Process) -> int:
    """Mapped libraries are left out, since a fork starts with none of their pages."""
    return int((memory := process.memory_info()).rss - memory.shared)


class Worker:
    def __init__(self, folder: str, inherited: dict[int, object]) -> None:
        self._inherited = inherited
        self._output = tempfile.TemporaryFile(dir=folder, buffering=0)  # noqa: SIM115
        self.connection, far_end = Pipe()
        self._pid = processes.fork(lambda: self._serve(far_end))
        far_end.close()
        self._baseline = _private_memory(psutil.Process())
        self.pieces = 0

    def can_open(self, parcel: Parcel) -> bool:
        return parcel.objects.keys() <= self._inherited.keys()

    def start(self, parcel: Parcel, seconds: float) -> None:
        self.started = self._memory_checked = time.monotonic()
        self._seconds = seconds
        self.pieces += 1
        with contextlib.suppress(OSError):  # if it has died, `collect` will say how
            self.connection.send_bytes(parcel.data)

    def _serve(self, connection: Any) -> None:
        self.connection.close()
        os.nice(5)  # the script, which finds the next launch, goes first
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGCHLD):
            signal.signal(number, signal.SIG_DFL)  # a handler of the script's would disguise how a process ended
        Monkeypatches().wrap(subprocess.Popen, "wait", _wait_for_tool)
        for descriptor in (1, 2):
            os.dup2(self._output.fileno(), descriptor)
        with contextlib.suppress(EOFError):
            while data := connection.recv_bytes():
                before = sum(os.times()[:4])
                try:
                    outcome = Outcome(_Unpacker(data, self._inherited).load()())
                except _ToolKilled as killed:
                    outcome = Outcome(end="fault", detail=str(killed))
                except MemoryError:
                    outcome = Outcome(end="memory", detail="ran out of memory")
                except Exception:
                    outcome = Outcome(end="fault", detail=traceback.format_exc(limit=-2).strip())
                processes.flush_output()
                connection.send(replace(outcome, seconds=max(sum(os.times()[:4]) - before, 1e-3)))

    def collect(self) -> Outcome[Any]:
        with contextlib.suppress(EOFError, OSError):
            outcome: Outcome[Any] = self.connection.recv()
            return replace(outcome, output=self._take_output())
        try:
            status = os.waitpid(self._pid, 0)[1]
        except ChildProcessError:  # the script reaps or ignores all children
            return Outcome(None, "fault", "ended without an answer", self._take_output())
        outside = processes.was_killed_from_outside(os.waitstatus_to_exitcode(status))
        return Outcome(None, "fault" if outside else "crash", processes.describe_end(status), self._take_output())

    def passed_limit(self) -> Outcome[Any] | None:
        now = time.monotonic()
        if now - self.started > self._seconds:
            return Outcome(None, "timeout", f"did not finish in {self._seconds:g} s", self._take_output())
        if now - self._memory_checked > _MEMORY_POLL:
            self._memory_checked = now
            if self._memory(with_children=now - self.started > 5) > MEMORY_LIMIT:
                detail = f"took more than {MEMORY_LIMIT / 2**30:g} GiB of memory"
                return Outcome(None, "memory", detail, self._take_output())
        return None

    def dismiss(self) -> None:
        self.connection.close()
        self._output.close()
        if not processes.has_ended(self._pid):
            processes.kill_group(self._pid)
            with contextlib.suppress(ChildProcessError):
                os.waitpid(self._pid, 0)

    def _memory(self, *, with_children: bool) -> int:
        with contextlib.suppress(psutil.Error):
            process = psutil.Process(self._pid)
            family = [process, *(process.children() if with_children else ())]
            return sum(map(_private_memory, family)) - self._baseline
        return 0

    def _take_output(self) -> str:
        descriptor = self._output.fileno()
        head = os.pread(descriptor, _OUTPUT_KEPT, 0)
        tail = os.pread(descriptor, _OUTPUT_KEPT, max(os.fstat(descriptor).st_size - _OUTPUT_KEPT, len(head)))
        self._output.seek(0)
        self._output.truncate()
        return (head + tail).decode(errors="replace")
