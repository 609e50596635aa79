"""Runs a launch on Triton's CPU interpreter, in place. Use a disposable process, as nothing here is undone."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from shmemdoctor.languages.interface import InterpreterError
from shmemdoctor.languages.triton.compat.launcher.layers import Call, bound_arguments, grid_of
from shmemdoctor.tensors.arguments import on_plain_cpu


def interpret(
    call: Call, storages: Sequence[Any], seconds: float, programs: Sequence[Any] | None = None, observer: Any = None
) -> None:
    """`call` is to the JIT function, which may touch only `storages`. An `observer` is told of each access."""
    try:
        from shmemdoctor.languages.triton.interpreter import patched
    except (ImportError, AttributeError) as error:
        raise InterpreterError("this Triton has no CPU interpreter") from error
    from shmemdoctor.languages.triton.interpreter.guards import guards

    if not patched.works():
        raise InterpreterError(f"this Triton's CPU interpreter does not work with NumPy {np.__version__}")
    if getattr(call.layer, "is_gluon", bool)():
        raise InterpreterError("the CPU interpreter does not run Gluon kernels")
    try:
        with on_plain_cpu(), np.errstate(all="ignore"):
            grid = grid_of(call)
            guards().watch(storages, math.prod(grid) if programs is None else len(programs), seconds, observer)
            patched.run(call.layer, bound_arguments(call), grid, programs)
    except Exception as error:
        cause: BaseException = error
        while not isinstance(cause, InterpreterError) and cause.__cause__:
            cause = cause.__cause__
        if isinstance(cause, InterpreterError):
            raise cause from None
        summary = " ".join(f"{type(cause).__name__}: {cause}".split())[:160]
        raise InterpreterError(f"the CPU interpreter stopped with {summary}") from error
