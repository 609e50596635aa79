"""Runs the user's program as Python would, and says how and where each of its processes ended."""

import atexit
import contextlib
import ctypes
import faulthandler
import functools
import gc
import multiprocessing.util
import os
import re
import runpy
import signal
import sys
import threading
import time
import traceback
import types
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

from shmemdoctor.errors import without_colours
from shmemdoctor.examination.context import Context
from shmemdoctor.model.dtypes import missing_dtype
from shmemdoctor.program.rounds import Round
from shmemdoctor.protocol import Program
from shmemdoctor.sandbox import process_calls
from shmemdoctor.source.sites import Sites, is_installed, is_machinery, is_own, is_projects
from shmemdoctor.system.monkeypatches import Monkeypatches
from shmemdoctor.system.starting import run_as_main
from shmemdoctor.system.startup.sitecustomize import SITE

ADVICE = "launches after this point were not seen"
_INSIDE = f"{ADVICE}; if this line works on a real GPU, the virtual one is at fault: please report it"
_BUILDS = re.compile(r"(^|_)(build|ninja|jit_compile)(_|$)")
_ASK = signal.SIGRTMAX - 1
_leave = os._exit


class Deaths:
    """Reports the errors that end a process of the program, or one of its threads."""

    def __init__(self, context: Context, round_: Round) -> None:
        self._context, self._round = context, round_
        self.doubt: Callable[[BaseException], object] = lambda _: None
        """This is told of each error first, since a made-up value may have caused it. It may excuse the error."""

    def watch_threads(self) -> None:
        threading.excepthook = lambda failure: self.of_script(failure.exc_value, "a thread of the script")

    def watch_child(self, patches: Monkeypatches) -> None:
        def died(kind: Any, error: BaseException, frames: Any) -> None:
            if not self._round.is_stopping():
                show(kind, error, frames)
                self._of_child(error)

        def run(original: Any, process: Any) -> None:
            """`multiprocessing` only prints the error, and the parent's would not name the cause."""
            try:
                original(process)
            except Exception as error:
                self._of_child(error)
                raise

        def describe(original: Any) -> Any:
            """SGLang's scheduler only logs the error that ends it, and has the whole program killed."""
            error = sys.exc_info()[1]
            if error and traceback.extract_tb(error.__traceback__)[0].name == "run_scheduler_process":
                self._of_child(error)
            return original()

        show, sys.excepthook = sys.excepthook, died
        patches.wrap(multiprocessing.process.BaseProcess, "run", run)
        patches.wrap_when_imported("sglang.srt.managers.scheduler", "get_exception_traceback", describe)
        self.watch_threads()

    def of_script(self, error: BaseException | None, who: str = "the script") -> None:
        if error is not None and not _is_success(error) and not self._round.is_stopping():
            if self.doubt(error):
                return
            self._round.note_death()
            if not isinstance(error, SystemExit):
                traceback.print_exception(type(error), error, _from_user_code(error))
            self._report(who, error)

    def _of_child(self, error: BaseException) -> None:
        if _is_side_build(error) and not self._round.news_of(os.getpid()):
            self._round.excuse_exit()
            message = f"a side process could not build an extension here: {summary_of(error):.200}"
            self._context.warn("side-build", message, os.environ.get(SITE))
            return
        if "Connection closed by peer" in str(error) and self._round.ended_on_purpose() & {*self._round.members()}:
            self._round.excuse_exit()  # the program is stopping its ranks one by one
            return
        if self.doubt(error):
            return
        if not isinstance(error, KeyboardInterrupt) and (self._round.note_death() or self._round.running):
            rank = os.environ.get("RANK")
            self._report(f"rank {rank}" if rank else "a process of the program", error)

    def _report(self, who: str, error: BaseException) -> None:
        context, site = self._context, self._context.sites.of_error(error)
        if any(error is fault for fault in context.scope.faults):
            return
        if isinstance(error, SystemExit):
            how = f"exited with status {error.code}" if isinstance(error.code, int) else f"exited: {error.code}"
            context.gap("script-died", f"{who} {how}", site, ADVICE)
            return
        is_inside = any(is_own(entry.filename) for entry in traceback.extract_tb(_from_user_code(error)))
        advice = _INSIDE if is_inside and context.task.host is None else ADVICE
        if dtype := missing_dtype(str(error)):
            advice = f"{dtype.reason}: {dtype.advice}"
        context.gap("script-died", f"{who} died with {summary_of(error)}", site, advice)


def run_program(context: Context, round_: Round, deaths: Deaths, instead: Callable[[], None] | None = None) -> None:
    """`instead` runs a case in another way than by calling its `run()`."""
    atexit._clear()
    atexit.register(multiprocessing.util._exit_function)  # type: ignore[attr-defined]
    vars(weakref.finalize)["_registry"].clear()
    setattr(weakref.finalize, "_registered_with_atexit", False)  # noqa: B010
    deaths.watch_threads()
    start = functools.partial(_start, context.task.program, round_, instead)
    join_threads = getattr(threading, "_shutdown")  # noqa: B009
    for step in (start, join_threads):
        try:
            step()
        except BaseException as error:
            deaths.of_script(error)
    atexit._run_exitfuncs()
    _finalize()


def _start(program: Program, round_: Round, instead: Callable[[], None] | None) -> None:
    sys.argv = [program.target, *program.arguments]
    if program.kind == "case":
        sys.path.insert(0, os.path.dirname(os.path.realpath(program.target)))
        (instead or case_function(program, "run"))()
    elif program.kind == "notebook":
        from shmemdoctor.program.notebook import run_notebook  # IPython takes a while to load

        run_notebook(program.target, round_.folder)
    else:
        run_as_main(program.target, is_module=program.kind == "module")


def _finalize() -> None:
    """Runs the user's `__del__` methods and closes their generators, as Python would while it shuts down."""
    gc.collect()
    living = gc.get_objects()
    codes = {kind: getattr(getattr(kind, "__del__", None), "__code__", None) for kind in set(map(type, living))}
    own = {kind for kind, code in codes.items() if code and not is_machinery(code.co_filename)}
    for found in living:
        with contextlib.suppress(Exception):  # Python only prints these
            if type(found) in own:
                found.__del__()
            elif type(found) is types.GeneratorType and not is_machinery(found.gi_code.co_filename):
                found.close()


def case_function(program: Program, name: str) -> Callable[[], object]:
    function = runpy.run_path(program.target, run_name="standalone").get(name)
    if not callable(function):
        raise LookupError(f"{program.target} defines no {name}()")
    return function  # type: ignore[no-any-return]


def _is_side_build(error: BaseException) -> bool:
    """Tells whether a library has started this Python to build something, which it does itself if it needs that."""
    frames = traceback.extract_tb(error.__traceback__)
    is_librarys = not any(is_projects(frame.filename) for frame in frames)
    is_started_by_library = is_installed(os.environ.get(SITE, "")) and not multiprocessing.parent_process()
    return is_librarys and is_started_by_library and any(_BUILDS.search(frame.name) for frame in frames)


def _is_success(error: BaseException) -> bool:
    return isinstance(error, SystemExit) and error.code in (None, 0)


def _from_user_code(error: BaseException) -> types.TracebackType | None:
    start = error.__traceback__
    while start and is_machinery(start.tb_frame.f_code.co_filename):
        start = start.tb_next
    return start


def summary_of(error: BaseException) -> str:
    text = without_colours(f"{type(error).__name__}: {error}")
    return " ".join(text.split()).removesuffix(":")[:500]


class Trace:
    """Tells from outside where a process was when it crashed, left or was asked, by what it wrote down then."""

    def __init__(self, folder: Path, sites: Sites, pid: int) -> None:
        self._path, self._status = folder / f"trace-{pid}", folder / f"status-{pid}"
        self._sites, self._pid = sites, pid

    def arm(self) -> None:
        """Sets up the trace. This is called in the process itself."""
        descriptor = os.open(self._path, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
        faulthandler.enable(descriptor, all_threads=False)
        faulthandler.register(_ASK, descriptor, all_threads=False)
        faulthandler.register(signal.SIGTERM, descriptor, all_threads=False, chain=True)
        os.register_at_fork(after_in_child=faulthandler.disable)
        process_calls.listen()

        def trace_and_leave(status: int) -> NoReturn:
            if os.getpid() == self._pid:
                with contextlib.suppress(OSError):
                    faulthandler.dump_traceback(descriptor, all_threads=False)
                    self._status.write_bytes(bytes([status & 0xFF]))
            _leave(status)

        os._exit = trace_and_leave

    def record_status_at_exit(self) -> None:
        """Only a parent learns how a process exits. But libc gives the status to a handler, and `fputc` is one."""
        libc = ctypes.CDLL(None)
        libc.fopen.restype = ctypes.c_void_p
        libc.on_exit(libc.fputc, ctypes.c_void_p(libc.fopen(os.fsencode(self._status), b"ae")))

    def status(self) -> int | None:
        """Returns the exit status of a process that has ended, unless a signal ended it."""
        return max(self._status.read_bytes() if self._status.exists() else b"", default=None)

    def fatal_signal(self) -> str | None:
        """The name is empty for SIGTERM, with which a program stops its own workers, and None if it is unknown."""
        text = self._text()
        if not text:
            return None
        crash = re.search(r"^Fatal Python error: (.*)", text, re.MULTILINE)
        return crash[1] if crash else ""

    def interrupt(self) -> str | None:
        self.ask()
        time.sleep(0.1)
        return self.site()

    def ask(self) -> None:
        """Has the process write down where it is."""
        with contextlib.suppress(ProcessLookupError):
            os.kill(self._pid, _ASK)

    def site(self) -> str | None:
        return next((self._sites.show(path, line) for path, line in self.frames() if not is_machinery(path)), None)

    def frames(self) -> list[tuple[str, int]]:
        """Returns those that it wrote down last, from the innermost out."""
        last = self._text().rpartition("(most recent call first)")[2]
        found = re.findall(r'^  File "(.*)", line (\d+) in ', last, re.MULTILINE)
        return [(path, int(line)) for path, line in found]

    def _text(self) -> str:
        return self._path.read_text(errors="replace") if self._path.exists() else ""
