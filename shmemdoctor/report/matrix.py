"""Lays out required against available, as a grid of cases or kernels by devices."""

import textwrap
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

from shmemdoctor.analysis.merging import numbered
from shmemdoctor.model import Device, Launch, Run
from shmemdoctor.model.launch import grouped
from shmemdoctor.report import words
from shmemdoctor.report.page import Page, Part, style_of

TITLE = "shared memory, KiB"
_MARKS = {"fails": "✗", "broken": "crash", "incomplete": "?", "not_applicable": "n/a"}
_LEGEND = {
    "fails": "✗ cannot launch",
    "broken": "crash: does not compile",
    "incomplete": "? not fully checked",
    "not_applicable": "n/a: not for this device",
}
_MOST_ROWS, _LEAST_NAME = 100, 18


@dataclass(frozen=True)
class Cell:
    verdict: str
    launch: Launch | None
    device: Device

    @property
    def other_limit(self) -> str:
        """Says what it fails against, unless that is the GPU's shared memory, which heads its column."""
        launch = self.launch
        if self.verdict != "fails" or launch is None:
            return ""
        is_usual = launch.resource == "shared_memory" and launch.available == self.device.shared_memory
        return "" if is_usual else words.limit_text(launch)

    @property
    def is_failure(self) -> bool:
        return self.launch is not None and self.launch.is_failure


@dataclass(frozen=True)
class Matrix:
    devices: list[Device]
    rows: dict[str, dict[str, Cell]]
    """The cells are keyed by the row's name, then by the device's label."""
    omitted: int = 0
    """These are rows that are left out; none of them is worse than one that is shown."""

    @cached_property
    def footnotes(self) -> dict[str, str]:
        """Gives a letter to each other limit that a cell fails against."""
        texts = dict.fromkeys(cell.other_limit for row in self.rows.values() for cell in row.values())
        return {text: chr(ord("a") + n % 26) * (1 + n // 26) for n, text in enumerate(filter(None, texts))}


def by_subject(runs: Sequence[Run], name_of: Callable[[Run], str] = lambda run: run.subject) -> Matrix:
    rows: dict[str, dict[str, Cell]] = {}
    for run in runs:
        failing = [launch for launch in run.launches if launch.verdict == run.verdict != "fits"]
        shown = max(failing or run.launches, key=_badness, default=None)
        rows.setdefault(name_of(run), {})[run.device.label] = Cell(run.verdict, shown, run.device)
    return Matrix(_devices(runs), rows)


def by_sweep(runs: Sequence[Run]) -> Matrix:
    """A script that is listed twice has the same values with other arguments."""
    is_plain = len({str(run.sweep) for run in runs}) == len({run.subject for run in runs})
    return by_subject(runs, lambda run: words.setting_text(dict(run.sweep)) if is_plain else " ".join(run.arguments))


def by_kernel(runs: Sequence[Run], *, verbose: bool = False) -> Matrix:
    """Gives each launch a row. A suite has too many, so there each kernel shows its worst."""
    is_pooled = any(run.tests or len(run.launches) > _MOST_ROWS for run in runs)
    rows: dict[str, dict[str, Cell]] = {}
    for run in runs:
        kernels = grouped(run.launches, lambda launch: launch.kernel)
        launches = {same[0].kernel: max(same, key=_badness) for same in kernels} if is_pooled else numbered(run)
        for name, launch in launches.items():
            rows.setdefault(name, {})[run.device.label] = Cell(launch.verdict, launch, run.device)
    ranked = sorted(rows, key=lambda name: max(_badness(cell.launch) for cell in rows[name].values() if cell.launch))
    omitted = set() if verbose else set(ranked[:-_MOST_ROWS])
    return Matrix(_devices(runs), {name: cells for name, cells in rows.items() if name not in omitted}, len(omitted))


def _badness(launch: Launch) -> tuple[bool, bool, bool, int]:
    return launch.is_failure, launch.is_unmeasured, launch.verdict != "fits", launch.required or 0


def cell_text(cell: Cell, matrix: Matrix) -> str:
    launch = cell.launch
    if cell.verdict not in ("fits", "fails") or launch is None:
        return _MARKS.get(cell.verdict, "")
    if cell.other_limit:
        return f"{_MARKS['fails']} ({matrix.footnotes[cell.other_limit]})"
    mark = "!" if cell.verdict == "fits" and cell.is_failure else _MARKS.get(cell.verdict, "")
    return f"{mark} {words.kibibytes(launch.required or 0)}".strip()


def footnotes(matrix: Matrix) -> list[str]:
    return [f"({letter}) {text}" for text, letter in matrix.footnotes.items()]


def legend(matrix: Matrix) -> list[str]:
    cells = [cell for row in matrix.rows.values() for cell in row.values()]
    entries = [text for verdict, text in _LEGEND.items() if any(cell.verdict == verdict for cell in cells)]
    if any(cell.verdict == "fits" and cell.is_failure for cell in cells):
        entries.append("! fits, but has grown or lacks headroom")
    if any(len(row) < len(matrix.devices) for row in matrix.rows.values()):
        entries.append("- not run there")
    if any(cell.launch and cell.launch.tests for cell in cells):
        entries.append("each kernel's worst launch")
    if matrix.omitted:
        entries.append(f"{matrix.omitted} smaller kernels are listed by --verbose")
    return entries


def draw(page: Page, matrix: Matrix, *, with_legend: bool = True) -> None:
    if not matrix.rows:
        return
    gap = 1 if len(matrix.devices) > 5 else 2
    is_narrow = len(matrix.devices) > 2
    columns = {
        device.label: [
            (words.kibibytes(device.shared_memory), "bold"),
            *(_styled(cells.get(device.label), matrix) for cells in matrix.rows.values()),
        ]
        for device in matrix.devices
    }
    if gap == 1:  # a mark must be nearer to its own figure than to its neighbour's
        columns = {label: [(text.replace(" ", ""), style) for text, style in one] for label, one in columns.items()}
    titles = {one.label: one.name.replace(" ", "\n") if is_narrow else one.name for one in matrix.devices}
    widths = {
        label: gap + max(map(len, [*titles[label].split("\n"), *(text for text, _ in column)]))
        for label, column in columns.items()
    }
    for labels in _packed(widths, page.view.width - _LEAST_NAME):
        room = page.view.width - sum(widths[label] for label in labels)
        folded = ("\n".join(textwrap.wrap(name, max(room, 8), subsequent_indent=" ")) for name in matrix.rows)
        names: list[Part] = [("available", "bold"), *folded]
        rows = list(zip(names, *(columns[label] for label in labels), strict=True))
        page.blank()
        page.table([TITLE, *map(titles.__getitem__, labels)], rows, right=range(1, len(labels) + 1), gap=gap)
    if not with_legend:
        return
    if entries := legend(matrix):
        page.line(("   ".join(entries), "dim"))
    for footnote in footnotes(matrix):
        page.line((footnote, "dim"), hang=4)


def _packed(widths: dict[str, int], room: int) -> list[list[str]]:
    """Shares the columns out among as many tables as they need."""
    tables: list[list[str]] = []
    for label, width in widths.items():
        if not tables or sum(widths[one] for one in tables[-1]) + width > room:
            tables.append([])
        tables[-1].append(label)
    return tables


def _styled(cell: Cell | None, matrix: Matrix) -> tuple[str, str]:
    return (cell_text(cell, matrix), style_of(cell.verdict, is_failure=cell.is_failure)) if cell else ("-", "dim")


def _devices(runs: Sequence[Run]) -> list[Device]:
    return list({run.device.label: run.device for run in runs}.values())
