"""Spreads work over disposable workers, on as many cores as the whole probe may use."""

import contextlib
import time
from collections.abc import Callable, Sequence
from multiprocessing.connection import wait
from typing import Any, TypeVar

from shmemdoctor.isolation.patience import pause_after
from shmemdoctor.isolation.slots import Slots
from shmemdoctor.isolation.worker import Outcome, Parcel, Worker

T = TypeVar("T")

_POLL = 0.1
_MAX_IDLE = 2
_MAX_PIECES = 100
_GIVEN_UP: Outcome[Any] = Outcome(end="fault", detail="was not run, after another config hit a limit")


class Pool:
    """A worker whose work went well takes more: a fresh fork costs about as much as a measurement."""

    def __init__(self, folder: str, jobs: int, heartbeat: Callable[[], object] = lambda: None) -> None:
        self.folder, self.jobs, self._heartbeat = folder, jobs, heartbeat
        self.seconds_spent = 0.0
        self._idle: list[Worker] = []

    def sibling(self) -> "Pool":
        """Returns a pool on the same cores, with its own account of time."""
        return Pool(self.folder, self.jobs, self._heartbeat)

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
        outcomes: list[Outcome[T]] = [_GIVEN_UP] * len(works)
        waiting = list(reversed(range(len(works))))
        suspect: set[int] = set()
        running: dict[Worker, tuple[int, int]] = {}
        started = time.monotonic()
        with contextlib.closing(Slots(self.folder, self.jobs)) as slots:
            while waiting or running:
                self._heartbeat()
                while waiting and (slot := slots.take()) is not None:
                    index = waiting.pop()
                    worker = None if index in suspect else self._take_idle(parcels[index])
                    worker = worker or Worker(self.folder, inherited)
                    worker.start(parcels[index], seconds)
                    running[worker] = index, slot
                patience = pause_after(started) if waiting and len(running) < self.jobs else _POLL
                ready = wait([worker.connection for worker in running], patience)
                for worker in list(running):
                    if not (outcome := worker.collect() if worker.connection in ready else worker.passed_limit()):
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
        self.close(keeping=_MAX_IDLE)
        return outcomes

    def close(self, keeping: int = 0) -> None:
        while len(self._idle) > keeping:
            self._idle.pop().dismiss()

    def _take_idle(self, parcel: Parcel) -> Worker | None:
        while self._idle:
            if (worker := self._idle.pop()).can_open(parcel):
                return worker
            worker.dismiss()
        return None
