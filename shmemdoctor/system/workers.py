"""Gets answers from workers: forks whose work may crash, hang or eat memory, and that are thrown away when it does."""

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
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from multiprocessing.connection import Pipe, wait
from typing import Any, Generic, Literal, TypeVar

import psutil

from shmemdoctor.system import processes
from shmemdoctor.system.monkeypatches import Monkeypatches
from shmemdoctor.system.processes import pause_after
from shmemdoctor.system.slots import Purpose, Slots

T = TypeVar("T")

MEMORY_LIMIT = 4 << 30
_OUTPUT_KEPT = 1 << 20
_MEMORY_POLL = 0.2
_PLAIN = (type(None), bool, int, float, str, bytes, tuple, list, dict, functools.partial)
_POLL = 0.1
_MAX_IDLE = 2
_MAX_PIECES = 100


@dataclass(frozen=True)
class Outcome(Generic[T]):
    value: T | None = None
    end: Literal["returned", "crash", "timeout", "memory", "fault"] = "returned"
    detail: str = ""
    output: str = ""
    """This is what the child wrote to its standard output and error."""
    seconds: float = 0
    """The work took this much processor time, which does not depend on how busy the machine is."""

    @property
    def last_line(self) -> str:
        """Returns the end of the detail, which for a traceback is the error itself."""
        return self.detail.splitlines()[-1]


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
    memory = process.memory_info()
    return int(memory.rss - memory.shared)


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


class Pool:
    """A worker whose work went well takes more: a fresh fork costs about as much as a measurement."""

    def __init__(self, folder: str, jobs: int, heartbeat: Callable[[], object] = lambda: None) -> None:
        self.folder, self.jobs, self._heartbeat = folder, jobs, heartbeat
        self.purpose: Purpose = "verdict"
        self.seconds_spent = 0.0
        self._idle: list[Worker] = []

    def sibling(self) -> "Pool":
        """Returns a pool on the same cores, with its own account of time."""
        pool = Pool(self.folder, self.jobs, self._heartbeat)
        pool.purpose = self.purpose
        return pool

    def run_alone(self, work: Callable[[], T], seconds: float) -> Outcome[T]:
        """Uses a fresh worker, for work that changes its process for good."""
        idle, self._idle = self._idle, []
        try:
            return self.map([work], seconds)[0]
        finally:
            self.close()
            self._idle = idle

    def map(
        self,
        works: Sequence[Callable[[], T]],
        seconds: float,
        went_well: Callable[[T], bool] = lambda _: True,
        copied: Sequence[object] = (),
    ) -> list[Outcome[T]]:
        """Returns an outcome per piece of work. After one hits a limit, those that have not started are given up."""
        copied_ids = set(map(id, copied))
        parcels = [Parcel(work, copied_ids) for work in works]
        inherited = {key: value for parcel in parcels for key, value in parcel.objects.items()}
        given_up: Outcome[T] = Outcome(end="fault", detail="was not run, after another config hit a limit")
        outcomes = [given_up] * len(works)
        waiting = list(reversed(range(len(works))))
        suspect: set[int] = set()
        running: dict[Worker, tuple[int, int]] = {}
        started = time.monotonic()
        with contextlib.closing(Slots(self.folder, self.jobs, self.purpose)) as slots:
            while waiting or running:
                self._heartbeat()
                while waiting:
                    slot = slots.take()
                    if slot is None:
                        break
                    index = waiting.pop()
                    worker = None if index in suspect else self._take_idle(parcels[index])
                    worker = worker or Worker(self.folder, inherited)
                    worker.start(parcels[index], seconds)
                    running[worker] = index, slot
                slots.tell_need(wants_more=bool(waiting))
                patience = pause_after(started) if waiting and len(running) < self.jobs else _POLL
                ready = wait([worker.connection for worker in running], patience)
                for worker in list(running):
                    outcome = worker.collect() if worker.connection in ready else worker.passed_limit()
                    if not outcome:
                        continue
                    index, slot = running.pop(worker)
                    slots.give_back(slot)
                    outcomes[index] = outcome
                    self.seconds_spent += outcome.seconds or time.monotonic() - worker.started
                    if outcome.value is not None and went_well(outcome.value) and worker.pieces < _MAX_PIECES:
                        self._idle.append(worker)
                        continue
                    worker.dismiss()
                    if outcome.end in ("timeout", "memory"):
                        waiting.clear()
                    elif outcome.end == "crash" and worker.pieces > 1:  # only a fresh process can be blamed
                        suspect.add(index)
                        waiting.append(index)
                if slots.must_give_way():
                    worker, (index, slot) = running.popitem()  # the last to start has the least to lose
                    worker.dismiss()
                    slots.give_back(slot)
                    waiting.append(index)
        self.close(keeping=_MAX_IDLE)
        return outcomes

    def close(self, keeping: int = 0) -> None:
        while len(self._idle) > keeping:
            self._idle.pop().dismiss()

    def _take_idle(self, parcel: Parcel) -> Worker | None:
        while self._idle:
            worker = self._idle.pop()
            if worker.can_open(parcel):
                return worker
            worker.dismiss()
        return None
