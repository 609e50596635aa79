"""Reads and writes the fixes file, which is versioned TOML that holds settings and digests, and no code."""

import hashlib
from collections.abc import Container, Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import tomli_w

from shmemdoctor.files.reading import read_toml
from shmemdoctor.files.tables import Table
from shmemdoctor.files.writing import require_writable, updating, write_text
from shmemdoctor.model import Device, Fix, Launch, Paste, Recipe, Report, Setting, Veto

FORMAT = 2
DIGEST_LENGTH = 24
COMPILED = "torch.compile"  # the `file` of an entry that holds options for Inductor
_HEADER = """\
# Working settings for GPU kernels, written by shmemdoctor with `--write-fixes`.
# Apply them with `shmemdoctor run --fixes FILE -- COMMAND`, or `shmemdoctor.apply_fixes(FILE)`.
# Each holds for one kernel source, architecture and Triton, and for the launches that its `reach` names.
# A changed setting no longer matches its digest and is not applied: write the file again instead.
"""
_GROUNDS = {
    "schedule": "the tiles stay as the author wrote them",
    "code": "the code shows that the result is the same",
    "code_and_test": "the code and a test on the CPU show that the result is the same",
    "test": "a test on the CPU shows the same result at these sizes",
    "option": "the kernel's generator offers these options for the same result",
    "vouched": "only your word says that the result is the same",
}
_TEXTS = ("kernel", "file", "source", "specialization", "original")
_SETTINGS = ("change", "was", "when", "config")
_LISTS = ("grid_follows", "dtypes", "tested")


@dataclass(frozen=True)
class Entry:
    recipe: Recipe
    arch: str
    triton: str
    """This is the version of the recipe's language."""
    note: str = ""
    limit: int = 0
    """This is the device's shared memory, against which other launches of the kernel are measured."""

    @property
    def launch(self) -> tuple[str, ...]:
        recipe = self.recipe
        scope = self.change if recipe.file == COMPILED else recipe.sizes  # several masks may have one signature
        return recipe.file, recipe.kernel, self.arch, self.triton, recipe.original, str(recipe.layers), scope

    @property
    def change(self) -> str:
        recipe = self.recipe
        if recipe.file == COMPILED and recipe.kernel.startswith(("options", "flex_attention")):
            return str(Paste("options" if recipe.kernel == "options" else "kernel_options", "", recipe.config))
        changes = ", ".join(f"{name} {recipe.was[name]} -> {value}" for name, value in recipe.change.items())
        return changes or f"the config {' '.join(f'{name}={value}' for name, value in recipe.config.items())}"


def digest_of(value: object) -> str:
    return hashlib.sha256(str(value).encode(errors="replace")).hexdigest()[:DIGEST_LENGTH]


def read_fixes(path: Path) -> list[Entry]:
    return _read(path)[0]


def write_fixes(report: Report, path: str | Path) -> int:
    """Adds each launch's recommended fix to the file, and takes out what is vetoed. Returns how many were written."""
    launches = [(run, launch) for run in report.runs for launch in run.launches]
    fixed = ((run, launch, launch.fix) for run, launch in launches if launch.fix and launch.fix.recipe)
    entries = [
        entry_for(launch, fix, run.device, launch.version or run.triton) for run, launch, fix in fixed if run.triton
    ]
    return add_fixes(entries, [veto for _, launch in launches for veto in launch.vetoes], Path(path))


def start_fixes(path: Path) -> None:
    """Makes sure now that entries can be added later, and leaves a file that can be applied even with none."""
    require_writable(path)
    if _has_content(path):
        _read(path)
    else:
        add_fixes((), (), path)


def add_fixes(new: Sequence[Entry], found: Sequence[Veto], path: Path) -> int:
    fresh = {entry.launch: entry for entry in new}
    with updating(path):
        stored, vetoes = _read(path) if _has_content(path) else ([], [])
        by_knob = {(veto.kernel, veto.source, veto.knob): veto for veto in (*vetoes, *found)}
        entries = {entry.launch: entry for entry in (*stored, *fresh.values()) if not _is_vetoed(entry, by_knob)}
        document = {
            "format": FORMAT,
            "fix": [_table_of(entries[launch]) for launch in sorted(entries)],
            "veto": [vars(by_knob[knob]) for knob in sorted(by_knob)],
        }
        write_text(path, _HEADER + tomli_w.dumps({key: value for key, value in document.items() if value}))
    return sum(entries.get(launch) is entry for launch, entry in fresh.items())


def stored_vetoes(path: Path) -> tuple[Veto, ...]:
    """Refuses a file that holds anything but fixes, so that it is never overwritten."""
    return tuple(_read(path)[1]) if _has_content(path) else ()


def _has_content(path: Path) -> bool:
    return path.is_file() and path.stat().st_size > 0


def _read(path: Path) -> tuple[list[Entry], list[Veto]]:
    document = Table(read_toml(path), str(path))
    document.require_format(FORMAT)
    document.allow_only("format", "fix", "veto")
    keys = [field.name for field in fields(Veto)]
    for table in document.tables("veto"):
        table.allow_only(*keys)
    vetoes = [Veto(*(table.get(key, str) for key in keys)) for table in document.tables("veto")]
    knobs = {(veto.kernel, veto.source, veto.knob) for veto in vetoes}
    return [entry for entry in map(_entry, document.tables("fix")) if not _is_vetoed(entry, knobs)], vetoes


def _is_vetoed(entry: Entry, knobs: Container[tuple[str, str, str]]) -> bool:
    return any((entry.recipe.kernel, entry.recipe.source, knob) in knobs for knob in entry.recipe.change)


def entry_for(launch: Launch, fix: Fix, device: Device, triton: str) -> Entry:
    assert fix.recipe is not None
    before = "crashed the compiler" if fix.recipe.crashes else f"needed {launch.required} of {launch.available}"
    note = f"{before}; now {fix.shared} B, and {_GROUNDS.get(fix.basis or '', fix.evidence)}"
    note += f" ({fix.reason})" if fix.reason else ""
    note += f"; {fix.speed}" if fix.speed and fix.speed.gain > 1 else ""
    return Entry(fix.recipe, device.arch, triton, note, device.shared_memory)


def _entry(table: Table) -> Entry:
    table.allow_only("arch", "triton", "note", "limit", *(field.name for field in fields(Recipe)))
    values: dict[str, Any] = {key: table.get(key, str) for key in _TEXTS}
    values |= {key: _setting(table, key) for key in _SETTINGS} | {key: table.strings(key) for key in _LISTS}
    values |= {"sizes": table.get("sizes", str, ""), "crashes": table.get("crashes", bool, False)}
    values["language"] = table.get("language", str, "triton")
    values["reach"] = table.choice("reach", ("launch", "sizes", "kernel"), "launch")
    recipe = Recipe(layers=table.get("layers", int), **values)
    is_whole = recipe.change.keys() == recipe.was.keys() and all(type(one) is int for one in recipe.change.values())
    if not (is_whole and (recipe.change or recipe.config)):
        table.fail("'change' and 'was' must give whole numbers for the same names")
    limit = table.get("limit", int, None if recipe.reach == "kernel" else 0)
    return Entry(recipe, table.get("arch", str), table.get("triton", str), table.get("note", str, ""), limit)


def _setting(table: Table, key: str) -> Setting:
    values = table.table(key).data
    if not all(type(value) in (int, float, bool, str) for value in values.values()):
        table.fail(f"{key!r} may hold only numbers, booleans and strings")
    return values


def _table_of(entry: Entry) -> dict[str, object]:
    place = {"kernel": entry.recipe.kernel, "file": entry.recipe.file, "arch": entry.arch, "triton": entry.triton}
    values = {**place, **vars(entry.recipe), "limit": entry.limit or "", "note": entry.note}
    values["language"] = "" if entry.recipe.language == "triton" else entry.recipe.language
    return {key: value for key, value in values.items() if value not in ({}, (), "") and value is not False}
