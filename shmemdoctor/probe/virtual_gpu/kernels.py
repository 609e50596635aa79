"""Stands in for a kernel's run: its outputs are marked, or are computed if the script needs them."""

import ctypes
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from shmemdoctor.examination.context import Context
from shmemdoctor.isolation.pool import Pool
from shmemdoctor.languages.interface import CapturedLaunch, Effects, InterpreterError
from shmemdoctor.probe.program.rounds import Round
from shmemdoctor.probe.virtual_gpu import addresses
from shmemdoctor.probe.virtual_gpu.reads import Reads
from shmemdoctor.probe.virtual_gpu.uncomputed import Uncomputed, origins_in
from shmemdoctor.tensors import marks
from shmemdoctor.tensors.arguments import bytes_of, tensors_of

_SECONDS_PER_LAUNCH = 20
_SECONDS_PER_RUN = 90
_MAX_OUTPUT = 1 << 28


class Kernels:
    def __init__(self, context: Context, round_: Round, reads: Reads) -> None:
        self._context, self._round, self._reads = context, round_, reads
        self.pool = Pool(context.plan.folder, context.plan.jobs)
        self._obstacles: dict[str, str] = {}

    def execute(self, launch: CapturedLaunch) -> None:
        if (effects := launch.effects()) is None:
            return
        named, key = effects.arguments, launch.configs[0].key
        inputs = _storages(named.values())
        self._check_arguments(launch.name, effects)
        outputs = _storages(value for name, value in named.items() if name in effects.written)
        if addressed := addresses.reached_by(effects):
            inputs, outputs = marks.distinct(inputs + addressed), marks.distinct(outputs + addressed)
        origin = marks.Origin(effects.definition, launch.name, is_kernel=True)
        origins = marks.origins_of(inputs) | origins_in(named.values())
        if self._reads.is_wanted(origin):
            self._round.note_launched(origin.key)
        if self._reads.is_wanted(origin) and not origins and not self._round.is_abandoned:
            obstacle = self._obstacles.get(key) or self._compute(launch, inputs, outputs)
            if obstacle is None:
                for storage in outputs:
                    marks.set_origins(storage, marks.EXACT)
                return
            origin = replace(origin, obstacle=self._obstacles.setdefault(key, obstacle))
        self._reads.written(outputs, origins | {origin})

    def _check_arguments(self, kernel: str, effects: Effects) -> None:
        for name, value in effects.arguments.items():
            if isinstance(value, Uncomputed) and name in effects.constants:
                self._reads.decide(value.origins)
            if any(map(_is_out_of_reach, tensors_of([value]))):
                # Either the script dies here on a real GPU, or the virtual one has lost track of the tensor.
                message = f"{kernel} is given a CPU tensor as {name}, which a real GPU refuses"
                self._context.gap("host-tensor", message, self._context.sites.here(), "move it to the GPU")

    def _compute(self, launch: CapturedLaunch, inputs: list[Any], outputs: list[Any]) -> str | None:
        """Computes the outputs on the CPU, and returns what prevented that, if anything did."""
        if sum(storage.nbytes() for storage in outputs) > _MAX_OUTPUT:
            return "its output is too large for the CPU interpreter"
        if self.pool.seconds_spent > min(_SECONDS_PER_RUN, self._context.plan.timeout):
            return "the time for the CPU interpreter is used up"
        seconds = min(_SECONDS_PER_LAUNCH, self._context.plan.timeout)

        try:
            interpret = launch.interpreter()
        except InterpreterError as error:
            return str(error)

        def work() -> list[bytes] | str:
            try:
                interpret(inputs, seconds)
            except InterpreterError as error:
                return str(error)
            return [bytes_of(storage).tobytes() for storage in outputs]

        with self._round.clock_stopped():
            outcome = self.pool.run_alone(work, seconds + 1)
        if not isinstance(outcome.value, list):
            return outcome.value or f"the CPU interpreter {outcome.detail.splitlines()[-1]}"
        for storage, data in zip(outputs, outcome.value, strict=True):
            ctypes.memmove(storage.data_ptr(), data, len(data))
        return None


def _is_out_of_reach(tensor: Any) -> bool:
    storage = marks.storage_of(tensor)
    return marks.first_place([storage]) is None and not hasattr(storage, "_virtual_pinned") and tensor.numel() > 0


def _storages(values: Iterable[Any]) -> list[Any]:
    return marks.distinct(marks.storages_in(tensors_of(values)))
