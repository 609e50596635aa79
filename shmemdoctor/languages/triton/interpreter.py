"""Runs a launch on Triton's CPU interpreter. Use a disposable process, as nothing here is undone."""

import re
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from shmemdoctor.languages.interface import InterpreterError, OutOfBoundsError
from shmemdoctor.languages.triton.launcher_shims import Call, bound_arguments, grid_of
from shmemdoctor.languages.triton.tiles.grids import Grid
from shmemdoctor.tensors import marks
from shmemdoctor.tensors.arguments import blank_like, map_tensors, on_plain_cpu, tensors_of

_SECONDS_TO_REHEARSE = 1.0
_MAY_COME_OF_ZEROS = re.compile("AssertionError|ZeroDivisionError|ValueError|takes more than")


def interpret(
    call: Call,
    storages: Sequence[Any],
    seconds: float,
    programs: Sequence[Grid] | None = None,
    observer: Any = None,
) -> None:
    """Runs a call to a JIT function in place. It may touch only `storages`. An `observer` is told of each access."""
    try:
        from shmemdoctor.languages.triton import interpreter_patches
    except (ImportError, AttributeError) as error:
        raise InterpreterError("this Triton has no CPU interpreter") from error
    if getattr(call.layer, "is_gluon", bool)():
        raise InterpreterError("the CPU interpreter does not run Gluon kernels")
    try:
        with on_plain_cpu(), np.errstate(all="ignore"):
            grid = grid_of(call)
            watch = interpreter_patches.Watch(grid, programs, storages, seconds, observer)
            interpreter_patches.run(call.layer, bound_arguments(call), watch)
    except Exception as error:
        cause: BaseException = error
        while not isinstance(cause, InterpreterError) and cause.__cause__:
            cause = cause.__cause__
        if isinstance(cause, InterpreterError):
            raise cause from None
        summary = " ".join(f"{type(cause).__name__}: {cause}".split())[:160]
        raise InterpreterError(f"the CPU interpreter stopped with {summary}") from error


def rehearsal(call: Call, grid: tuple[int, ...]) -> Callable[[], float]:
    """Returns what times the call's first program, on zeros."""
    layer = call.layer
    arguments = {name: map_tensors(value, blank_like) for name, value in bound_arguments(call).items()}
    # A made-up float would report its uses.
    arguments |= {name: float.__float__(value) for name, value in arguments.items() if isinstance(value, float)}
    storages = marks.storages_in(tensors_of(arguments.values()))

    def seconds() -> float:
        started = time.process_time()
        try:
            interpret(Call(layer, (), {**arguments, "grid": grid}), storages, _SECONDS_TO_REHEARSE, [(0, 0, 0)])
        except InterpreterError as error:
            if not isinstance(error, OutOfBoundsError) and not _MAY_COME_OF_ZEROS.search(str(error)):
                raise
        return time.process_time() - started

    return lambda: min(seconds(), seconds())  # the first also rewrites the kernel
