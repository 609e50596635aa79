"""Tells, before a program is started again, whether the CPU could compute what it has skipped within its limits."""

import math
import weakref
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from shmemdoctor.analysis.space import Candidate
from shmemdoctor.examination.context import Context
from shmemdoctor.languages.interface import CapturedLaunch, InterpreterError
from shmemdoctor.program.rounds import Round
from shmemdoctor.system.workers import Pool
from shmemdoctor.tensors import marks
from shmemdoctor.tensors.marks import Origin, Origins

SECONDS_PER_LAUNCH = 20
SECONDS_PER_RUN = 90
MEMORY_WHEN_NEEDED = 4 << 30
_SECONDS_PER_FORK = 0.1  # each launch is interpreted in a process of its own
_LEAST_SECONDS_PER_PROGRAM = 0.0002
_SECONDS_TO_REHEARSE = 20
large: "weakref.WeakSet[Any]" = weakref.WeakSet()
"""These are the large storages on the virtual GPU."""


@dataclass
class _Kernel:
    """Counts the launches of a kernel that were skipped."""

    origin: Origin
    rehearse: Callable[[], float]
    launches: int = 0
    programs: int = 0
    largest_grid: int = 0
    pace: float | str | None = None
    """This is the time of one program, or why the interpreter cannot run it, once that has been tried."""

    @property
    def seconds_per_program(self) -> float:
        return self.pace if isinstance(self.pace, float) else _LEAST_SECONDS_PER_PROGRAM

    @property
    def seconds(self) -> float:
        return self.launches * _SECONDS_PER_FORK + self.programs * self.seconds_per_program


class Forecast:
    def __init__(self, context: Context, round_: Round) -> None:
        self._context, self._round = context, round_
        self.pool = Pool(context.plan.folder, context.plan.jobs)
        """The interpreter runs here, so this counts its time."""
        self._kernels: dict[str, _Kernel] = {}
        self._operators = defaultdict[str, float](float)
        self._promised: set[str] = set()
        """The next round is to compute these already."""

    def renew(self) -> None:
        self.pool.seconds_spent = 0
        for record in (self._kernels, self._operators, self._promised):
            record.clear()

    def skipped_operator(self, origin: Origin, seconds: float) -> None:
        self._operators[origin.key] += seconds

    def skipped_launch(self, origin: Origin, launch: CapturedLaunch) -> None:
        if origin.key not in self._kernels:
            self._kernels[origin.key] = _Kernel(origin, launch.rehearsal())
        kernel, programs = self._kernels[origin.key], math.prod(launch.dispatch(Candidate(0)).grid)
        kernel.launches += 1
        kernel.programs += programs
        kernel.largest_grid = max(kernel.largest_grid, programs)

    def promise(self, origins: Origins) -> None:
        self._promised |= {origin.key for origin in origins}

    def obstacle(self, origins: Origins) -> tuple[str, str] | None:
        """Returns the name of what the next round could not compute of these, and why."""
        if blocked := [origin for origin in origins if origin.obstacle]:
            first = min(blocked, key=lambda origin: origin.key)
            return first.label, str(first.obstacle)
        keys = self._promised | {origin.key for origin in origins}
        kernels = [kernel for key, kernel in self._kernels.items() if key in keys]
        if found := self._of_operators(origins, keys) or self._of_kernels(kernels):
            return found
        self._rehearse([kernel for kernel in kernels if kernel.pace is None])
        return self._of_kernels(kernels)

    def _of_operators(self, origins: Origins, keys: set[str]) -> tuple[str, str] | None:
        costliest = max(origins, key=lambda origin: (self._operators[origin.key], origin.key)).label
        seconds = sum(self._operators[key] for key in keys)
        if self._round.seconds + seconds > self._context.options.timeout:
            return costliest, "the CPU would not compute it within the time limit"
        held = (storage for storage in list(large) if not origins.isdisjoint(marks.origins_of([storage])))
        if sum(storage.nbytes() for storage in held) > MEMORY_WHEN_NEEDED:
            return costliest, f"computing it on the CPU would take more than {MEMORY_WHEN_NEEDED >> 30} GiB"
        return None

    def _of_kernels(self, kernels: list[_Kernel]) -> tuple[str, str] | None:
        timeout = self._context.options.timeout
        per_launch, per_run = min(SECONDS_PER_LAUNCH, timeout), min(SECONDS_PER_RUN, timeout)
        for kernel in kernels:
            if isinstance(kernel.pace, str):
                return kernel.origin.label, kernel.pace
            if kernel.largest_grid * kernel.seconds_per_program > per_launch:
                return kernel.origin.label, f"it takes more than {per_launch:g} s on the CPU interpreter"
        if kernels and self.pool.seconds_spent + sum(kernel.seconds for kernel in kernels) > per_run:
            slowest = max(kernels, key=lambda kernel: kernel.seconds)
            return slowest.origin.label, f"the launches behind it take more than {per_run:g} s on the CPU interpreter"
        return None

    def _rehearse(self, kernels: list[_Kernel]) -> None:
        """Runs one program of each kernel. Where that gives no answer, the next round may try."""

        def pace_of(kernel: _Kernel) -> float | str:
            try:
                return kernel.rehearse()
            except InterpreterError as error:
                return str(error)

        if not kernels:
            return
        with self._round.clock_stopped():
            paces = self.pool.run_alone(lambda: list(map(pace_of, kernels)), _SECONDS_TO_REHEARSE).value
        for kernel, pace in zip(kernels, paces or [_LEAST_SECONDS_PER_PROGRAM] * len(kernels), strict=True):
            kernel.pace = pace
