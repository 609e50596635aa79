"""Stands in for a kernel's run: its outputs are marked, or are computed if the script needs them.

Its outputs include the tensors that it can reach by an address that the script has taken, so those are tracked too.
"""

import ctypes
import functools
import itertools
import sys
from collections.abc import Iterable
from dataclasses import replace
from types import FrameType
from typing import Any

import numpy as np
import torch

from shmemdoctor.examination.context import Context
from shmemdoctor.languages.interface import CapturedLaunch, Effects, InterpreterError
from shmemdoctor.made_up.floats import Uncomputed, origins_in
from shmemdoctor.program.rounds import Round
from shmemdoctor.source import sites
from shmemdoctor.source.syntax import called_name, calls_in, statements_at
from shmemdoctor.source.variables import variables_in
from shmemdoctor.system.monkeypatches import Monkeypatches
from shmemdoctor.tensors import marks
from shmemdoctor.tensors.arguments import align, bytes_of, tensors_of
from shmemdoctor.virtual_gpu import serving
from shmemdoctor.virtual_gpu.forecast import SECONDS_PER_LAUNCH, SECONDS_PER_RUN
from shmemdoctor.virtual_gpu.reads import Reads

_LARGEST_TABLE = 1 << 23  # bytes
_MAX_OUTPUT = 1 << 28
_MOST_COUNTS = 1 << 18
_SECONDS_UNASKED = 20
_FORWARDERS = ("torch.overrides", "torch.storage", "torch._tensor", "torch.utils._device")


def watch_addresses(patches: Monkeypatches, reads: Reads) -> None:
    def address_of(original: Any, storage: Any) -> Any:
        expose(storage, sys._getframe(2), reads)
        return original(storage)

    patches.wrap(torch.UntypedStorage, "data_ptr", address_of)


def expose(storage: Any, caller: FrameType | None, reads: Reads) -> None:
    while caller and caller.f_globals.get("__name__") in _FORWARDERS:
        caller = caller.f_back
    if caller is None or sites.is_machinery(caller.f_code.co_filename) or isinstance(storage, torch.Tensor):
        return
    if marks.first_place([storage]) is None:  # the host can read its own memory through the address
        storage._virtual_shared = True
        if origins := marks.origins_of([storage]):
            reads.show(origins, "data_ptr")
    elif storage not in marks.exposed:
        align(storage)
    marks.exposed.add(storage)


def reached_by(effects: Effects) -> list[Any]:
    """Returns the storages that a launch can reach other than through its tensors: by an address, or a distance."""
    exposed = list(marks.exposed)
    if not exposed or effects.follows_addresses:
        return exposed
    tensors = list(tensors_of(effects.arguments.values()))
    tables = marks.distinct(marks.storages_in(filter(_is_table, tensors)))
    parts = [bytes_of(table)[: table.nbytes() // 8 * 8].view(np.int64) for table in tables]
    numbers = np.concatenate([np.array(list(_integers(effects.arguments.values())), np.int64), *parts])
    reached = _holding(numbers, exposed)
    for tensor in tensors:
        own = marks.storage_of(tensor)
        if own in marks.exposed:
            start, others = own.data_ptr(), [storage for storage in exposed if storage is not own]
            far = numbers[(numbers < 0) | (numbers * tensor.element_size() > 2 * own.nbytes())]
            addresses = np.concatenate([start + far, start + far * tensor.element_size()])
            reached += _holding(addresses, others, exactly=True)
    return reached


def _is_table(tensor: Any) -> bool:
    is_wide = tensor.element_size() == 8 and not tensor.is_floating_point()
    return bool(is_wide and marks.storage_of(tensor).nbytes() <= _LARGEST_TABLE)


def _integers(values: Iterable[Any]) -> Iterable[int]:
    for value in values:
        if isinstance(value, tuple):
            yield from _integers(value)
        elif type(value) is int and abs(value) < 1 << 56:
            yield value


def _holding(addresses: Any, storages: list[Any], *, exactly: bool = False) -> list[Any]:
    ordered = np.sort(addresses)
    spans = [(one.data_ptr(), one.data_ptr() + (1 if exactly else one.nbytes())) for one in storages]
    counts = np.diff(np.searchsorted(ordered, np.array(spans, np.int64).reshape(-1, 2)))
    return [storage for storage, count in zip(storages, counts, strict=True) if count]


class Kernels:
    def __init__(self, context: Context, round_: Round, reads: Reads) -> None:
        self._context, self._round, self._reads = context, round_, reads
        self._pool = reads.forecast.pool
        self._obstacles: dict[str, str] = {}

    def execute(self, launch: CapturedLaunch) -> None:
        self._reads.launching()
        effects = launch.effects()
        if effects is None:
            return
        named, key = effects.arguments, launch.configs[0].key
        inputs = _storages(named.values())
        self._check_arguments(launch.name, effects)
        outputs = _storages(value for name, value in named.items() if name in effects.written)
        # An engine's addresses are those of its caches, which the host does not read.
        if not serving.is_at_work() and (addressed := reached_by(effects)):
            inputs, outputs = marks.distinct(inputs + addressed), marks.distinct(outputs + addressed)
        origin = marks.Origin(effects.definition, launch.name, is_kernel=True)
        origins = marks.origins_of(inputs) | origins_in(named.values())
        if self._reads.is_wanted(origin):
            self._round.note_launched(origin.key)
        if sum(storage.nbytes() for storage in outputs) > _MAX_OUTPUT:
            origin = replace(origin, obstacle="its output is too large for the CPU interpreter")
        elif not origins and not self._round.is_abandoned and self._is_needed(origin, named.values()):
            obstacle = self._obstacles.get(key) or self._compute(launch, inputs, outputs)
            if obstacle is None:
                for storage in outputs:
                    marks.set_origins(storage, marks.EXACT)
                return
            origin = replace(origin, obstacle=self._obstacles.setdefault(key, obstacle))
        else:
            self._reads.forecast.skipped_launch(origin, launch)
        self._reads.written(outputs, origins | {origin})

    def _is_needed(self, origin: marks.Origin, arguments: Iterable[Any]) -> bool:
        """A library's small kernel of integers, such as a router's counts, is not worth another start."""
        if self._reads.is_wanted(origin):
            return True
        is_small = all(not one.is_floating_point() and one.numel() <= _MOST_COUNTS for one in tensors_of(arguments))
        if not is_small or self._pool.seconds_spent > _SECONDS_UNASKED:
            return False
        if serving.is_at_work():  # it may read its tables anywhere, but not into a graph
            return not marks.recordings
        launchers = itertools.islice(sites.user_frames(), 2)  # another library may have wrapped the launch
        return any(_library_reads_after(frame.f_code.co_filename, frame.f_lineno) for frame in launchers)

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
        if self._pool.seconds_spent > min(SECONDS_PER_RUN, self._context.options.timeout):
            return "the time for the CPU interpreter is used up"
        seconds = min(SECONDS_PER_LAUNCH, self._context.options.timeout)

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
            outcome = self._pool.run_alone(work, seconds + 1)
        if not isinstance(outcome.value, list):
            return outcome.value or f"the CPU interpreter {outcome.last_line}"
        for storage, data in zip(outputs, outcome.value, strict=True):
            ctypes.memmove(storage.data_ptr(), data, len(data))
        return None


@functools.cache
def _library_reads_after(path: str, line: int) -> bool:
    around = statements_at(path, line) if sites.is_installed(path) else []
    later = calls_in(*variables_in(path).after(around[-1])) if around else []
    return any(called_name(call) in ("item", "tolist") for call in later)


def _is_out_of_reach(tensor: Any) -> bool:
    storage = marks.storage_of(tensor)
    return marks.first_place([storage]) is None and not hasattr(storage, "_virtual_pinned") and tensor.numel() > 0


def _storages(values: Iterable[Any]) -> list[Any]:
    return marks.distinct(marks.storages_in(tensors_of(values)))
