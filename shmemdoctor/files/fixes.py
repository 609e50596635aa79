"""Reads and writes the fixes file, which is versioned TOML that holds settings and digests, and no code."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import tomli_w

from shmemdoctor.files.reading import read_toml
from shmemdoctor.files.tables import Table
from shmemdoctor.files.writing import updating, write_text
from shmemdoctor.model import Recipe, Report, Setting

FORMAT = 1
_HEADER = """\
# Working settings for Triton kernels, written by `shmemdoctor check --write-fixes`.
# Apply them with `shmemdoctor run --fixes FILE SCRIPT`, or `shmemdoctor.apply_fixes(FILE)`.
# Each holds for one launch: the same kernel source, specialization, architecture and Triton.
# A changed setting no longer matches its digest and is not applied: write the file again instead.
"""
_TEXTS = ("kernel", "file", "source", "specialization", "original")
_SETTINGS = ("change", "was", "when", "config")


@dataclass(frozen=True)
class Entry:
    recipe: Recipe
    arch: str
    triton: str
    note: str = ""

    @property
    def launch(self) -> tuple[str, ...]:
        recipe = self.recipe
        return recipe.file, recipe.kernel, self.arch, self.triton, recipe.original, str(recipe.layers)


def read_fixes(path: Path) -> list[Entry]:
    document = Table(read_toml(path), str(path))
    document.require_format(FORMAT)
    document.allow_only("format", "fix")
    return [_entry(table) for table in document.tables("fix")]


def write_fixes(report: Report, path: str | Path) -> int:
    """Adds each launch's `closest` to the file, which keeps its other entries. Returns how many were written."""
    path = Path(path)
    fresh = {entry.launch: entry for entry in _entries_of(report)}
    with updating(path):
        entries = {**{entry.launch: entry for entry in existing_fixes(path)}, **fresh}
        tables = [_table_of(entries[launch]) for launch in sorted(entries)]
        write_text(path, _HEADER + tomli_w.dumps({"format": FORMAT, "fix": tables}))
    return len(fresh)


def existing_fixes(path: Path) -> list[Entry]:
    """Refuses a file that holds anything else, so that it is never overwritten."""
    return read_fixes(path) if path.is_file() and path.stat().st_size else []


def _entries_of(report: Report) -> Iterator[Entry]:
    for run in report.runs:
        for launch in run.launches:
            if (fix := launch.closest) and fix.recipe and run.triton:
                note = f"needed {launch.required} of {launch.available}; now {fix.shared} B ({fix.evidence})"
                yield Entry(fix.recipe, run.device.arch, run.triton, note)


def _entry(table: Table) -> Entry:
    table.allow_only("arch", "triton", "note", "layers", "grid_follows", *_TEXTS, *_SETTINGS)
    kernel, file, source, specialization, original = (table.get(key, str) for key in _TEXTS)
    change, was, when, config = (_setting(table, key) for key in _SETTINGS)
    if not change or change.keys() != was.keys() or not all(type(value) is int for value in change.values()):
        table.fail("'change' and 'was' must give whole numbers for the same names")
    layers, follows = table.get("layers", int), table.strings("grid_follows")
    recipe = Recipe(kernel, file, source, specialization, original, layers, change, was, when, config, follows)
    return Entry(recipe, table.get("arch", str), table.get("triton", str), table.get("note", str, ""))


def _setting(table: Table, key: str) -> Setting:
    values = table.table(key).data
    if not all(type(value) in (int, float, bool, str) for value in values.values()):
        table.fail(f"{key!r} may hold only numbers, booleans and strings")
    return values


def _table_of(entry: Entry) -> dict[str, object]:
    place = {"kernel": entry.recipe.kernel, "file": entry.recipe.file, "arch": entry.arch, "triton": entry.triton}
    fields = {**place, **vars(entry.recipe), "note": entry.note}
    return {key: value for key, value in fields.items() if value not in ({}, (), "")}
