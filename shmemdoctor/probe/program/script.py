"""Runs the user's program as Python would, and says how it ended."""

import atexit
import contextlib
import gc
import os
import runpy
import sys
import threading
import traceback
import types
import weakref
from collections.abc import Callable

from shmemdoctor.examination.context import Context
from shmemdoctor.hooks.programs import run_as_main
from shmemdoctor.protocol import Program
from shmemdoctor.source import sites

ADVICE = "launches after this point were not seen"
_INSIDE = f"{ADVICE}; if this line works on a real GPU, the virtual one is at fault: please report it"


def run_program(
    context: Context, instead: Callable[[], None] | None = None, on_zero: Callable[[], object] = int
) -> bool:
    """Returns whether it came to its end. `instead` runs a case in another way than by calling its `run()`.

    `on_zero` is called if it dies of a division by zero, which a made-up value may have caused.
    """
    ended = True
    atexit._clear()
    vars(weakref.finalize)["_registry"].clear()
    setattr(weakref.finalize, "_registered_with_atexit", False)  # noqa: B010
    threading.excepthook = lambda failure: _report(context, "a thread of the script", failure.exc_value)
    try:
        _start(context.task.program, instead)
    except BaseException as error:
        ended = _is_success(error)
        if isinstance(error, ZeroDivisionError):
            on_zero()
        _report(context, "the script", error)
    for finish in (getattr(threading, "_shutdown"), atexit._run_exitfuncs, _finalize):  # noqa: B009
        finish()
    return ended


def _start(program: Program, instead: Callable[[], None] | None) -> None:
    sys.argv = [program.target, *program.arguments]
    if program.kind == "case":
        sys.path.insert(0, os.path.dirname(os.path.realpath(program.target)))
        (instead or case_function(program, "run"))()
    else:
        run_as_main(program.target, is_module=program.kind == "module")


def _finalize() -> None:
    """Runs the user's `__del__` methods and closes their generators, as Python would while it shuts down."""
    gc.collect()
    living = gc.get_objects()
    codes = {kind: getattr(getattr(kind, "__del__", None), "__code__", None) for kind in set(map(type, living))}
    own = {kind for kind, code in codes.items() if code and not sites.is_machinery(code.co_filename)}
    for found in living:
        with contextlib.suppress(Exception):  # Python only prints these
            if type(found) in own:
                found.__del__()
            elif type(found) is types.GeneratorType and not sites.is_machinery(found.gi_code.co_filename):
                found.close()


def case_function(program: Program, name: str) -> Callable[[], object]:
    function = runpy.run_path(program.target, run_name="standalone").get(name)
    if not callable(function):
        raise LookupError(f"{program.target} defines no {name}()")
    return function  # type: ignore[no-any-return]


def _is_success(error: BaseException) -> bool:
    return isinstance(error, SystemExit) and error.code in (None, 0)


def _report(context: Context, who: str, error: BaseException | None) -> None:
    if error is None or _is_success(error) or any(error is fault for fault in context.scope.faults):
        return
    site = context.sites.of_error(error)
    if isinstance(error, SystemExit):
        how = f"exited with status {error.code}" if isinstance(error.code, int) else f"exited: {error.code}"
        context.gap("script-died", f"{who} {how}", site, ADVICE)
        return
    start = error.__traceback__
    while start and sites.is_machinery(start.tb_frame.f_code.co_filename):
        start = start.tb_next
    traceback.print_exception(type(error), error, start)
    is_inside = any(sites.is_own(entry.filename) for entry in traceback.extract_tb(start))
    advice = _INSIDE if is_inside and context.task.host is None else ADVICE
    context.gap("script-died", f"{who} died with {summary_of(error)}", site, advice)


def summary_of(error: BaseException) -> str:
    return " ".join(f"{type(error).__name__}: {error}".split()).removesuffix(":")[:500]
