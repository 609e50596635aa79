"""Sends a report to a file or to standard output, where nothing else is written.

Holds the exit codes.

Makes SIGTERM and a closed terminal end a check as Ctrl-C does.
"""

import contextlib
import enum
import os
import shutil
import signal
import sys
from collections.abc import Callable, Collection
from pathlib import Path

from shmemdoctor.errors import UsageError, suggestion
from shmemdoctor.model import Report
from shmemdoctor.project.settings import require_spared
from shmemdoctor.report import View, render
from shmemdoctor.store.files import require_writable, write_text


class Exit(enum.IntEnum):
    OK = 0
    FAILURE = 1
    USAGE = 2
    INCOMPLETE = 3
    INTERRUPTED = 130


def exit_for(*, failed: bool, complete: bool) -> Exit:
    return Exit.FAILURE if failed else Exit.OK if complete else Exit.INCOMPLETE


def exit_of_check(report: Report) -> Exit:
    return exit_for(failed=report.has_failure, complete=report.is_complete)


class Interrupts(contextlib.ExitStack):
    """This context manager remembers which signal came, for the exit code."""

    code: int = Exit.INTERRUPTED

    def __enter__(self) -> "Interrupts":
        for number in (signal.SIGTERM, getattr(signal, "SIGHUP", signal.SIGTERM)):  # Windows has no SIGHUP
            if signal.getsignal(number) == signal.SIG_DFL:  # under nohup it is ignored
                self.callback(signal.signal, number, signal.signal(number, self._interrupt))
        return self

    def _interrupt(self, number: int, _: object) -> None:
        self.code = 128 + number
        raise KeyboardInterrupt


_MIN_WIDTH, _MAX_WIDTH = 40, 120


class Destination:
    """It is made before the work starts, so that a wrong format or path costs no time."""

    def __init__(self, format_name: str, path: Path | None, formats: Collection[str], *, verbose: bool = False) -> None:
        if format_name not in formats:
            raise UsageError(
                f"--format must be one of {', '.join(formats)}, not {format_name!r}{suggestion(format_name, formats)}"
            )
        self.format = format_name
        self._path = None if path == Path("-") else path
        if self._path:
            require_writable(self._path)
        self.view = View(verbose=verbose) if self._path else terminal_view(verbose)

    def spare(self, *paths: str | Path | None) -> "Destination":
        """Refuses to write over any of these."""
        require_spared("the report", self._path, paths)
        return self

    def deliver(self, work: Callable[..., Report], *, is_useful_in_part: bool = False, is_live: bool = False) -> Report:
        from shmemdoctor.checking.session import Interrupted
        from shmemdoctor.cli.progress import terminal_progress

        interrupts = Interrupts()
        try:
            with interrupts, terminal_progress(terminal_view(False) if is_live else None) as progress:
                report = work(progress=progress)
        except KeyboardInterrupt as interrupt:
            if is_useful_in_part and isinstance(interrupt, Interrupted):
                self.write(render(interrupt.report, self.format, self.view))
            raise SystemExit(interrupts.code) from None
        self.write(render(report, self.format, self.view))
        return report

    def write(self, text: str) -> None:
        if self._path is None:
            _print(text)
            return
        try:
            write_text(self._path, text)
        except UsageError:
            _print(text)  # the work is done: do not lose it
            raise


def terminal_view(verbose: bool) -> View:
    wants_color = os.environ.get("FORCE_COLOR") or (sys.stdout.isatty() and os.environ.get("TERM") != "dumb")
    return View(
        width=max(_MIN_WIDTH, min(shutil.get_terminal_size().columns, _MAX_WIDTH)),
        color=bool(wants_color) and not os.environ.get("NO_COLOR"),
        unicode=str(sys.stdout.encoding).lower().startswith("utf"),
        verbose=verbose,
    )


def _print(text: str) -> None:
    try:
        encoding = sys.stdout.encoding or "utf-8"
        sys.stdout.write(text.encode(encoding, "backslashreplace").decode(encoding))
        sys.stdout.flush()
    except OSError as error:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or Python complains again as it exits
        if not isinstance(error, BrokenPipeError):
            raise UsageError(f"cannot write the report: {error.strerror}") from None
