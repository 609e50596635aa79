"""The progress bar and the script's own output, on standard error."""

import re

import rich.progress
from rich.console import Console
from rich.table import Column
from rich.text import Text

from shmemdoctor.report.words import printable
from shmemdoctor.runner.progress import Progress

_COLORS = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
_LONGEST_LINE = 1 << 16


class TerminalProgress(Progress):
    """A context manager. The bar is drawn only on a terminal."""

    def __init__(self) -> None:
        self._console = Console(stderr=True)
        self._bar = rich.progress.Progress(
            rich.progress.BarColumn(24),
            rich.progress.MofNCompleteColumn(),
            rich.progress.TimeElapsedColumn(),
            rich.progress.TextColumn(
                "{task.description}", markup=False, table_column=Column(no_wrap=True, max_width=38)
            ),
            console=self._console,
            transient=True,
            redirect_stdout=False,
            redirect_stderr=False,
            refresh_per_second=4,
            disable=not self._console.is_terminal,
        )
        self._task = self._bar.add_task("loading torch and Triton", total=None)
        self._runs = 0
        self._speaker: str | None = None
        self._unfinished: dict[str, str] = {}

    def __enter__(self) -> "TerminalProgress":
        self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        for run, rest in list(self._unfinished.items()):
            if rest:
                self.printed(run, "\n")
        if not self._bar.disable:
            self._bar.stop()

    def planned(self, runs: int) -> None:
        self._runs += runs
        self._bar.update(self._task, total=self._runs)

    def working(self, what: str) -> None:
        self._bar.update(self._task, description=printable(what))

    def finished(self) -> None:
        self._bar.advance(self._task)

    def printed(self, run: str, text: str) -> None:
        lines, ended, rest = (self._unfinished.get(run, "") + text).rpartition("\n")
        self._unfinished[run] = rest[-_LONGEST_LINE:]
        if not ended:
            return
        if self._runs > 1 and run != self._speaker:
            self.note(f"--- {run}")
        self._speaker = run
        # A line that redraws itself is shown as it ended.
        shown = (line.rstrip("\r").rpartition("\r")[2] for line in _COLORS.sub("", lines).split("\n"))
        self._write(Text(printable("\n".join(shown))))

    def note(self, text: str) -> None:
        self._write(Text(printable(text), style="dim"))

    def _write(self, text: Text) -> None:
        if self._bar.disable:
            print(text.plain, file=self._console.file, flush=True)
        else:
            self._console.print(text, soft_wrap=True)
