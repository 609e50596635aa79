"""Required against available, as a grid of cases or kernels by devices."""

from collections.abc import Sequence
from dataclasses import dataclass

from shmemdoctor.analysis.versions import numbered
from shmemdoctor.model import Device, Launch, Run
from shmemdoctor.report import words
from shmemdoctor.report.page import STYLES, Page, Part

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
}
_CELL = 7


@dataclass(frozen=True)
class Cell:
    verdict: str
    launch: Launch | None


@dataclass(frozen=True)
class Matrix:
    devices: list[Device]
    rows: dict[str, dict[str, Cell]]
    """By name, then by the device's label."""


def by_subject(runs: Sequence[Run]) -> Matrix:
    rows: dict[str, dict[str, Cell]] = {}
    for run in runs:
        failing = [launch for launch in run.launches if launch.verdict == run.verdict != "fits"]
        shown = failing[0] if failing else max(run.launches, key=lambda launch: launch.required or 0, default=None)
        rows.setdefault(run.subject, {})[run.device.label] = Cell(run.verdict, shown)
    return Matrix(_devices(runs), rows)


def by_kernel(runs: Sequence[Run]) -> Matrix:
    rows: dict[str, dict[str, Cell]] = {}
    for run in runs:
        for name, launch in numbered(run).items():
            rows.setdefault(name, {})[run.device.label] = Cell(launch.verdict, launch)
    return Matrix(_devices(runs), rows)


def cell_text(cell: Cell) -> str:
    launch = cell.launch
    if cell.verdict not in ("fits", "fails") or launch is None:
        return _MARKS.get(cell.verdict, "")
    figure = _UNITS.get(launch.resource or "") or str(-(-(launch.required or 0) // 1024))
    return f"{_MARKS.get(cell.verdict, '')} {figure}".strip()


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
            found = [cells.get(device.label) for device in devices]
            rows.append([name, *((cell_text(cell), STYLES[cell.verdict]) if cell else ("-", "dim") for cell in found)])
        titles = [device.name.replace(" ", "\n") if len(devices) > 2 else device.name for device in devices]
        page.blank()
        page.table(
            ["shared memory, KiB", *titles], rows, right=range(1, len(devices) + 1), gap=1 if len(devices) > 5 else 2
        )
    verdicts = {cell.verdict for cells in matrix.rows.values() for cell in cells.values()}
    legend = [text for verdict, text in _LEGEND.items() if verdict in verdicts]
    if any(len(cells) < len(matrix.devices) for cells in matrix.rows.values()):
        legend.append("- not run there")
    if legend:
        page.line(("   ".join(legend), "dim"))


def _devices(runs: Sequence[Run]) -> list[Device]:
    return list({run.device.label: run.device for run in runs}.values())
