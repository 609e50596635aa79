"""Lays out required against available, as a grid of cases or kernels by devices."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from shmemdoctor.analysis.versions import numbered
from shmemdoctor.model import Device, Launch, Run
from shmemdoctor.report import words
from shmemdoctor.report.page import Page, Part, style_of

_MARKS = {"fails": "✗", "broken": "crash", "incomplete": "?", "not_applicable": "n/a"}
_LEGEND = {
    "fails": "✗ cannot launch",
    "broken": "crash: does not compile",
    "incomplete": "? not fully checked",
    "not_applicable": "n/a: not for this device",
}
_UNITS = {
    "tensor_memory": "tmem",
    "threads": "thr",
    "registers": "regs",
    "device_heap": "heap",
    "address_space": "addr",
    "grid": "grid",
    "cooperative_grid": "coop",
    "cluster": "clus",
    "global_scratch": "alloc",
}
_CELL, _MOST_ROWS = 7, 100


@dataclass(frozen=True)
class Cell:
    verdict: str
    launch: Launch | None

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


def by_subject(runs: Sequence[Run], name_of: Callable[[Run], str] = lambda run: run.subject) -> Matrix:
    rows: dict[str, dict[str, Cell]] = {}
    for run in runs:
        failing = [launch for launch in run.launches if launch.verdict == run.verdict != "fits"]
        worst = max(run.launches, key=_badness, default=None)
        shown = max(failing, key=lambda launch: launch.is_failure, default=worst)
        rows.setdefault(name_of(run), {})[run.device.label] = Cell(run.verdict, shown)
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
        kernels = words.grouped(run.launches, lambda launch: launch.kernel)
        launches = {same[0].kernel: max(same, key=_badness) for same in kernels} if is_pooled else numbered(run)
        for name, launch in launches.items():
            rows.setdefault(name, {})[run.device.label] = Cell(launch.verdict, launch)
    ranked = sorted(rows, key=lambda name: max(_badness(cell.launch) for cell in rows[name].values() if cell.launch))
    omitted = set() if verbose else set(ranked[:-_MOST_ROWS])
    return Matrix(_devices(runs), {name: cells for name, cells in rows.items() if name not in omitted}, len(omitted))


def _badness(launch: Launch) -> tuple[bool, bool, bool, int]:
    return launch.is_failure, launch.is_unmeasured, launch.verdict != "fits", launch.required or 0


def cell_text(cell: Cell) -> str:
    launch = cell.launch
    if cell.verdict not in ("fits", "fails") or launch is None:
        return _MARKS.get(cell.verdict, "")
    figure = _UNITS.get(launch.resource or "") or str(-(-(launch.required or 0) // 1024))
    return f"{'!' if cell.verdict == 'fits' and cell.is_failure else _MARKS.get(cell.verdict, '')} {figure}".strip()


def legend(matrix: Matrix) -> list[str]:
    cells = [cell for row in matrix.rows.values() for cell in row.values()]
    entries = [text for verdict, text in _LEGEND.items() if any(cell.verdict == verdict for cell in cells)]
    if any(cell.verdict == "fits" and cell.is_failure for cell in cells):
        entries.append("! fits, but has grown or lacks headroom")
    if any(len(row) < len(matrix.devices) for row in matrix.rows.values()):
        entries.append("- not run there")
    if any(cell.launch and cell.launch.tests for cell in cells):
        entries.append("each kernel's worst launch")
    return entries + ([f"{matrix.omitted} smaller kernels are listed by --verbose"] if matrix.omitted else [])


def draw(page: Page, matrix: Matrix) -> None:
    if not matrix.rows:
        return
    names = min(max(map(len, matrix.rows)), 24)
    per_table = max(1, (page.view.width - names) // _CELL)
    for start in range(0, len(matrix.devices), per_table):
        devices = matrix.devices[start : start + per_table]
        rows: list[list[Part]] = [
            [("available", "bold"), *((words.kibibytes(d.shared_memory), "bold") for d in devices)]
        ]
        for name, cells in matrix.rows.items():
            rows.append([name, *(_styled(cells.get(device.label)) for device in devices)])
        titles = [device.name.replace(" ", "\n") if len(devices) > 2 else device.name for device in devices]
        page.blank()
        page.table(
            ["shared memory, KiB", *titles], rows, right=range(1, len(devices) + 1), gap=1 if len(devices) > 5 else 2
        )
    if entries := legend(matrix):
        page.line(("   ".join(entries), "dim"))


def _styled(cell: Cell | None) -> Part:
    return (cell_text(cell), style_of(cell.verdict, is_failure=cell.is_failure)) if cell else ("-", "dim")


def _devices(runs: Sequence[Run]) -> list[Device]:
    return list({run.device.label: run.device for run in runs}.values())
