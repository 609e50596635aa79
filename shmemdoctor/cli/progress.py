"""Shows on standard error the progress bar, the script's own output, and each failure as it is found."""

import re
import sys
from collections.abc import Callable, Iterator

from shmemdoctor.checking.progress import Progress
from shmemdoctor.model import Launch, Run
from shmemdoctor.report import View, advice
from shmemdoctor.report.words import count, printable
from shmemdoctor.system import debug

_COLORS = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
_LONGEST_LINE = 1 << 16
_QUIET_SECONDS = 30
Counts = Callable[[Run], bool]
"""Tells whether the failure in a run counts, and so gets its lines."""


class PlainProgress(Progress):
    """This context manager shows progress with no bar, for a pipe or a log."""

    def __init__(self, counts: Counts) -> None:
        self._counts = counts
        self._runs, self._has_hinted = 0, False
        self._speaker: str | None = None
        self._unfinished: dict[str, str] = {}
        self._noted: set[str] = set()

    def __enter__(self) -> Progress:
        return self

    def __exit__(self, *_: object) -> None:
        for run, rest in list(self._unfinished.items()):
            if rest:
                self.printed(run, "\n")

    def planned(self, runs: int) -> None:
        self._runs += runs

    def watching(self, device: str, kernels: int, quiet_seconds: float) -> None:
        if quiet_seconds > _QUIET_SECONDS and not self._has_hinted:
            self._has_hinted = True
            self._show(f"{_found(device, kernels, quiet_seconds)}; --until-quiet stops a program that goes on")

    def failed(self, run: Run, launch: Launch) -> None:
        if self._counts(run):
            self.note(advice.failure_line(launch, run.device))

    def heal_tried(self, run: Run, launch: Launch) -> None:
        if self._counts(run):
            self.note(advice.heal_line(launch, run.device))

    def printed(self, run: str, text: str) -> None:
        lines, ended, rest = (self._unfinished.get(run, "") + text).rpartition("\n")
        self._unfinished[run] = rest[-_LONGEST_LINE:]
        if not ended:
            return
        if self._runs > 1 and run != self._speaker:
            self._show(f"--- {run}")
        self._speaker = run
        # A line that redraws itself is shown as it ended.
        self._show("\n".join(line.rstrip("\r").rpartition("\r")[2] for line in _COLORS.sub("", lines).split("\n")))

    def note(self, text: str) -> None:
        if text not in self._noted:
            self._noted.add(text)
            self._show(text)

    def _show(self, text: str) -> None:
        print(printable(text), file=sys.stderr, flush=True)


class BarProgress(PlainProgress):
    def __init__(self, counts: Counts) -> None:
        from rich import progress
        from rich.console import Console, RenderableType
        from rich.table import Column

        super().__init__(counts)
        above = self._above = list[RenderableType]()

        class Bar(progress.Progress):
            def get_renderables(self) -> Iterator[RenderableType]:
                yield from (*above, *super().get_renderables())

        self._bar = Bar(
            progress.BarColumn(16),
            progress.MofNCompleteColumn(),
            progress.TimeElapsedColumn(),
            progress.TextColumn("{task.description}", markup=False, table_column=Column(no_wrap=True, max_width=48)),
            console=Console(stderr=True),
            transient=True,
            redirect_stdout=False,
            redirect_stderr=False,
            refresh_per_second=4,
        )
        self._task = self._bar.add_task("loading torch and Triton", total=None)

    def __enter__(self) -> Progress:
        self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        super().__exit__()
        self._bar.stop()

    def planned(self, runs: int) -> None:
        super().planned(runs)
        self._bar.update(self._task, total=self._runs)

    def working(self, what: str) -> None:
        self._bar.update(self._task, description=printable(what))

    def watching(self, device: str, kernels: int, quiet_seconds: float) -> None:
        self.working(_found(device, kernels, quiet_seconds))

    def finished(self) -> None:
        self._bar.advance(self._task)

    def _show(self, text: str) -> None:
        self._bar.console.out(printable(text), highlight=False)


class PlainScan(PlainProgress):
    """Shows only notes and what a case prints, since a log cannot be drawn again."""

    def watching(self, device: str, kernels: int, quiet_seconds: float) -> None:
        """A case ends by itself."""


class LiveScan(BarProgress):
    """Fills the table above the bar, until the report takes its place."""

    def __init__(self, view: View, counts: Counts) -> None:
        super().__init__(counts)
        self._view, self._measured = view, list[Run]()

    def measured(self, run: Run) -> None:
        from rich.text import Text

        from shmemdoctor.devices import common_devices
        from shmemdoctor.report import matrix
        from shmemdoctor.report.page import Page

        self._measured.append(run)
        page = Page(self._view)
        table, usual = matrix.by_subject(self._measured), [device.label for device in common_devices()]
        # The answers come in any order, and the columns keep that of the report.
        table.devices.sort(key=lambda device: usual.index(device.label) if device.label in usual else -1)
        matrix.draw(page, table, with_legend=False)
        self._above[:] = [Text.from_ansi(page.finish())]
        self._bar.refresh()


def _found(device: str, kernels: int, quiet_seconds: float) -> str:
    return f"{device}: {count(kernels, 'kernel')}, nothing new for {quiet_seconds:.0f} s"


def terminal_progress(table: View | None, counts: Counts) -> PlainProgress:
    """With a view for `table`, results are shown as they come."""
    has_bar = sys.stderr.isatty() and not debug.channels()  # a bar would draw over the log
    if table:
        return LiveScan(table, counts) if has_bar else PlainScan(counts)
    return BarProgress(counts) if has_bar else PlainProgress(counts)
