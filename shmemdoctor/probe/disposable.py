"""Runs work that may crash, hang or eat memory, each piece in a forked child with a time and a memory limit."""

import contextlib
import fcntl
import os
import pickle
import select
import signal
import tempfile
import time
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Generic, Literal, TypeVar

import psutil

from shmemdoctor.probe import processes

T = TypeVar("T")

MEMORY_LIMIT = 4 << 30
_OUTPUT_KEPT = 1 << 20
_POLL = 0.1
_POLL_FOR_SLOT = 0.005


@dataclass(frozen=True)
class Outcome(Generic[T]):
    value: T | None = None
    end: Literal["returned", "crash", "timeout", "memory", "fault"] = "returned"
    detail: str = ""
    output: str = ""
    """What the child wrote to its standard output and error."""


class Slots:
    """A semaphore across the probe's processes. The kernel frees a dead holder's locks, so no slot is ever lost."""

    def __init__(self, folder: str, count: int) -> None:
        self._file = os.open(os.path.join(folder, "slots"), os.O_RDWR | os.O_CREAT, 0o600)
        self._count = count
        self._held: set[int] = set()

    def take(self) -> int | None:
        for slot in set(range(self._count)) - self._held:
            with contextlib.suppress(OSError):
                fcntl.lockf(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, slot)
                self._held.add(slot)
                return slot
        return None

    def give_back(self, slot: int) -> None:
        fcntl.lockf(self._file, fcntl.LOCK_UN, 1, slot)
        self._held.remove(slot)

    def close(self) -> None:
        os.close(self._file)


class Pool:
    def __init__(self, folder: str, jobs: int, heartbeat: Callable[[], object] = lambda: None) -> None:
        self.folder, self.jobs, self._heartbeat = folder, jobs, heartbeat
        self.seconds_spent = 0.0

    def run(self, work: Callable[[], T], seconds: float) -> Outcome[T]:
        return self.map([work], seconds)[0]

    def map(self, works: Sequence[Callable[[], T]], seconds: float) -> list[Outcome[T]]:
        """One outcome per piece of work. After one has hit a limit, those that have not started are given up."""
        outcomes: list[Outcome[T]] = [Outcome(end="fault", detail="given up after another hit a limit")] * len(works)
        waiting = list(reversed(range(len(works))))
        running: dict[_Child[T], tuple[int, int]] = {}
        with contextlib.closing(Slots(self.folder, self.jobs)) as slots:
            while waiting or running:
                self._heartbeat()
                while waiting and (slot := slots.take()) is not None:
                    index = waiting.pop()
                    running[_Child(works[index], self.folder, seconds)] = index, slot
                poller = select.poll()
                for child in running:
                    poller.register(child.answer, select.POLLIN)
                ready = dict(poller.poll(1000 * (_POLL_FOR_SLOT if waiting and len(running) < self.jobs else _POLL)))
                for child in list(running):
                    if outcome := (child.collect() if child.answer in ready else child.enforce_limits()):
                        index, slot = running.pop(child)
                        slots.give_back(slot)
                        outcomes[index] = outcome
                        self.seconds_spent += time.monotonic() - child.started
                        if outcome.end in ("timeout", "memory"):
                            waiting.clear()
        return outcomes


class _Child(Generic[T]):
    def __init__(self, work: Callable[[], T], folder: str, seconds: float) -> None:
        self._seconds = seconds
        self._output = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
        self.answer, reply = os.pipe()
        self._pid = processes.fork(lambda: self._serve(work, reply))
        os.close(reply)
        self.started = time.monotonic()
        self._memory_checked = self.started
        self._inherited = psutil.Process().memory_info().rss

    def _serve(self, work: Callable[[], T], reply: int) -> None:
        os.nice(5)  # the script, which finds the next launch, goes first
        for descriptor in (1, 2):
            os.dup2(self._output.fileno(), descriptor)
        try:
            outcome = Outcome(work())
        except MemoryError:
            outcome = Outcome(end="memory", detail="ran out of memory")
        except Exception:
            outcome = Outcome(end="fault", detail=traceback.format_exc(limit=-2).strip())
        processes.flush_output()
        with os.fdopen(reply, "wb") as pipe:
            pickle.dump(outcome, pipe)

    def collect(self) -> Outcome[T]:
        with os.fdopen(self.answer, "rb", closefd=False) as pipe:
            data = pipe.read()
        status, output = self._finish()
        with contextlib.suppress(EOFError, pickle.UnpicklingError):
            outcome: Outcome[T] = pickle.loads(data)
            return Outcome(outcome.value, outcome.end, outcome.detail, output)
        # These come from outside, such as the system's killer when memory runs out: the work is not to blame.
        outside = os.WIFSIGNALED(status) and os.WTERMSIG(status) in (signal.SIGKILL, signal.SIGTERM, signal.SIGINT)
        return Outcome(None, "fault" if outside else "crash", processes.describe_end(status), output)

    def enforce_limits(self) -> Outcome[T] | None:
        now = time.monotonic()
        if now - self.started > self._seconds:
            return self._stop("timeout", f"did not finish in {self._seconds:g} s")
        if now - self._memory_checked > 2 * _POLL:
            self._memory_checked = now
            if self._memory(with_children=now - self.started > 5) > MEMORY_LIMIT:
                return self._stop("memory", f"took more than {MEMORY_LIMIT / 2**30:g} GiB of memory")
        return None

    def _memory(self, *, with_children: bool) -> int:
        with contextlib.suppress(psutil.Error):
            process = psutil.Process(self._pid)
            family = [process, *(process.children() if with_children else ())]
            return int(sum(member.memory_info().rss for member in family) - self._inherited)
        return 0

    def _stop(self, end: Literal["timeout", "memory"], detail: str) -> Outcome[T]:
        processes.kill_group(self._pid)
        return Outcome(None, end, detail, self._finish()[1])

    def _finish(self) -> tuple[int, str]:
        os.close(self.answer)
        try:
            status = os.waitpid(self._pid, 0)[1]
        except ChildProcessError:  # the script reaps or ignores all children
            status = signal.SIGABRT
        with self._output as file:
            size = file.seek(0, os.SEEK_END)
            file.seek(0)
            data = file.read(_OUTPUT_KEPT)
            file.seek(max(size - _OUTPUT_KEPT, len(data)))
            return status, (data + file.read()).decode(errors="replace")
