"""Reads and writes the fixes file, which is versioned TOML that holds settings and digests, and no code."""

from collections.abc import Container, Sequence
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Annotated, Literal, NamedTuple

import tomli_w

from shmemdoctor.errors import UsageError
from shmemdoctor.model import Fix, Launch, Paste, Recipe, Report, Run, Setting, Veto
from shmemdoctor.model.codec import StoredAs, decode_table
from shmemdoctor.model.launch import COMPILED
from shmemdoctor.store.files import read_toml, require_writable, updating, write_text
from shmemdoctor.system.digests import digest

FORMAT = 3
_FIRST_WITH_HEALS = 3
DIGEST_LENGTH = 24
GRAPH_OPTIONS = "options"  # the `kernel` of such an edit, if its options are for a whole graph
_HEADER = """\
# Heals and edits for GPU kernels, written by shmemdoctor with `--write-fixes`.
# Apply them with `shmemdoctor run --fixes FILE -- COMMAND`, or `shmemdoctor.apply_fixes(FILE)`.
# A [[heal]] lets a kernel be rebuilt to fit, on any GPU and with any Triton.
# A [[fix]] holds for one kernel source, architecture and Triton, and for the launches that its `reach` names.
# A changed setting no longer matches its digest and is not applied: write the file again instead.
"""
_GROUNDS = {
    "schedule": "the tiles stay as the author wrote them",
    "code": "by its code the tile only cuts up a range",
    "code_and_test": "by its code and a test on the CPU the tile only cuts up a range",
    "doubted": "its code leaves a doubt to watch for",
    "test": "a test on the CPU saw no difference at these sizes",
    "option": "the kernel's generator offers these options",
    "vouched": "only your word speaks for the tile",
}


@dataclass(frozen=True)
class EditEntry:
    """Holds one edit, and the architecture and compiler for which it was found."""

    recipe: Recipe
    arch: str
    version: str
    """This is the version of the recipe's language. The file calls it `triton`, even for Helion or TileLang."""
    note: str = ""
    limit: int = 0
    """This is the device's shared memory, against which other launches of the kernel are measured."""
    heal_first: bool = False
    """Says whether it is applied only where no heal exists, since it was written before edits had to be asked for."""

    @property
    def is_for_torch_compile(self) -> bool:
        """Tells whether the recipe names no file, and holds torch's version as `source` and options as `config`."""
        return self.recipe.file == COMPILED

    @property
    def applied_by(self) -> str:
        """Returns the name of the language that puts the edit on a launch."""
        return "inductor" if self.is_for_torch_compile else self.recipe.language

    @property
    def key(self) -> tuple[str, ...]:
        """Returns what tells launches apart. A file holds one entry for each key."""
        recipe = self.recipe
        scope = self.change if self.is_for_torch_compile else recipe.sizes  # several masks may have one signature
        return recipe.file, recipe.kernel, self.arch, self.version, recipe.original, str(recipe.layers), scope

    @property
    def subject(self) -> str:
        """Returns the name of what is changed, for a message."""
        return COMPILED if self._keyword == "options" else self.recipe.kernel

    @property
    def change(self) -> str:
        """Returns the edit in words."""
        recipe = self.recipe
        if self._keyword:
            return str(Paste(self._keyword, "", recipe.config))
        if recipe.change:
            return ", ".join(f"{name} {recipe.was[name]} -> {value}" for name, value in recipe.change.items())
        return "the config " + " ".join(f"{name}={value}" for name, value in recipe.config.items())

    @property
    def _keyword(self) -> Literal["options", "kernel_options"] | None:
        """Returns the keyword by which a user would pass the edit, to `torch.compile` or to flex attention."""
        if not self.is_for_torch_compile:
            return None
        if self.recipe.kernel.startswith("flex_attention"):
            return "kernel_options"
        return "options" if self.recipe.kernel == GRAPH_OPTIONS else None


@dataclass(frozen=True)
class HealEntry:
    """Lets a kernel be healed. A heal needs no evidence, so the name is all that it takes."""

    kernel: str
    always: bool = False
    """Says whether it is healed even where the program catches the error."""
    note: str = ""


class Fixes(NamedTuple):
    """Holds all that a fixes file says."""

    edits: Sequence[EditEntry] = ()
    heals: Sequence[HealEntry] = ()
    vetoes: Sequence[Veto] = ()

    @property
    def healed(self) -> tuple[str, ...]:
        return (*(entry.kernel for entry in self.heals), *self._healed_first)

    @property
    def always_healed(self) -> tuple[str, ...]:
        return (*(entry.kernel for entry in self.heals if entry.always), *self._healed_first)

    @property
    def _healed_first(self) -> list[str]:
        """The edit that such a heal replaces was applied whether or not the program would catch the error."""
        replaced = (entry for entry in self.edits if entry.heal_first)
        return [COMPILED if entry.is_for_torch_compile else entry.recipe.kernel for entry in replaced]


@dataclass(frozen=True, kw_only=True)
class _FixTable(Recipe):
    """A `[[fix]]` is an `EditEntry` with its recipe laid out flat, and with nothing empty written."""

    change: Setting = field(default_factory=dict)
    was: Setting = field(default_factory=dict)
    arch: str
    triton: str
    note: str = ""
    limit: int | None = None
    heal_first: bool = False

    def as_entry(self) -> EditEntry:
        numbers = (*self.change.values(), *self.was.values())
        is_whole = self.change.keys() == self.was.keys() and all(type(one) is int for one in numbers)
        if not (is_whole and (self.change or self.config)):
            raise UsageError("'change' and 'was' must give whole numbers for the same names")
        if self.reach == "kernel" and self.limit is None:
            raise UsageError("'limit' is missing")
        recipe = Recipe(**{one.name: getattr(self, one.name) for one in fields(Recipe)})
        return EditEntry(recipe, self.arch, self.triton, self.note, self.limit or 0, self.heal_first)


@dataclass(frozen=True)
class _FixesFile:
    format: int
    heal: tuple[HealEntry, ...] = ()
    fix: tuple[Annotated[EditEntry, StoredAs(_FixTable, _FixTable.as_entry)], ...] = ()
    veto: tuple[Veto, ...] = ()


def digest_of(value: object) -> str:
    return digest(str(value))[:DIGEST_LENGTH]


def read_fixes(path: Path) -> Fixes:
    stored = decode_table(_FixesFile, read_toml(path), str(path), newest_format=FORMAT)
    knobs = _by_knob(stored.veto)
    edits = [entry for entry in stored.fix if not _is_vetoed(entry, knobs)]
    if stored.format < _FIRST_WITH_HEALS:
        edits = list(map(_migrated, edits))
    return Fixes(edits, list(stored.heal), list(stored.veto))


def stored_fixes(path: Path) -> Fixes:
    """Reads a file that may not be there yet. One that holds anything but fixes is refused, and never overwritten."""
    return read_fixes(path) if path.is_file() and path.stat().st_size else Fixes()


def write_fixes(report: Report, path: str | Path, *, retile: bool = False) -> int:
    """Adds each failure's heal to the file, or with `retile` its recommended edit. Returns how many were written."""
    launches = [(run, launch) for run in report.runs for launch in run.launches]
    entries = [entry_for(run, launch, retile=retile) for run, launch in launches]
    vetoes = [veto for _, launch in launches for veto in launch.vetoes]
    return add_fixes([entry for entry in entries if entry], vetoes, Path(path))


def entry_for(run: Run, launch: Launch, *, retile: bool) -> EditEntry | HealEntry | None:
    """Returns what is stored for a launch: an edit that was asked for, else its heal, else fewer stages.

    A tile that `--tune` has named counts as asked for.
    """
    if not run.triton:
        return None
    fix = launch.fix
    if fix and fix.recipe and (retile or fix.basis in ("test", "vouched")):
        return _edit_entry(run, launch, fix)
    if heal := launch.heal:
        note = ", ".join([f"on {run.device.arch} with Triton {run.triton}: now {heal.shared} B", *heal.changes])
        return HealEntry(launch.healed_as, heal.is_caught, note)
    fix = launch.fewer_stages
    return _edit_entry(run, launch, fix) if fix and fix.recipe else None


def start_fixes(path: Path) -> None:
    """Makes sure now that entries can be added later, and leaves a file that can be applied even with none."""
    require_writable(path)
    if not any(stored_fixes(path)):
        add_fixes((), (), path)


def add_fixes(new: Sequence[EditEntry | HealEntry], found: Sequence[Veto], path: Path) -> int:
    """Returns how many of the entries the file then holds. What is vetoed is taken out."""
    fresh = {entry.key: entry for entry in new if isinstance(entry, EditEntry)}
    fresh_heals = [entry for entry in new if isinstance(entry, HealEntry)]
    with updating(path):
        stored = stored_fixes(path)
        by_knob = _by_knob([*stored.vetoes, *found])
        edits = {one.key: one for one in (*stored.edits, *fresh.values()) if not _is_vetoed(one, by_knob)}
        # Of the entries for one kernel the last counts, and one that heals always comes last.
        heals = {one.kernel: one for one in sorted((*stored.heals, *fresh_heals), key=lambda one: one.always)}
        document = {
            "format": FORMAT,
            "fix": [_table_of(edits[key]) for key in sorted(edits)],
            "veto": [vars(by_knob[knob]) for knob in sorted(by_knob)],
        }
        text = tomli_w.dumps({key: value for key, value in document.items() if value})
        write_text(path, _HEADER + text + "".join(_heal_text(heals[name]) for name in sorted(heals)))
    kept = [entry for key, entry in fresh.items() if edits.get(key) is entry]
    return len(kept) + len({entry.kernel for entry in fresh_heals})


def _by_knob(vetoes: Sequence[Veto]) -> dict[tuple[str, str, str], Veto]:
    return {(veto.kernel, veto.source, veto.knob): veto for veto in vetoes}


def _is_vetoed(entry: EditEntry, knobs: Container[tuple[str, str, str]]) -> bool:
    return any((entry.recipe.kernel, entry.recipe.source, knob) in knobs for knob in entry.recipe.turned_alone)


def _edit_entry(run: Run, launch: Launch, fix: Fix) -> EditEntry:
    assert fix.recipe is not None
    before = "crashed the compiler" if fix.recipe.crashes else f"needed {launch.required} of {launch.available}"
    note = f"{before}; now {fix.shared} B, and {_GROUNDS.get(fix.basis or '', fix.evidence)}"
    note += f" ({fix.reason})" if fix.reason else ""
    note += f"; {fix.speed}" if fix.speed and fix.speed.gain > 1 else ""
    return EditEntry(fix.recipe, run.device.arch, launch.version or run.triton or "", note, run.device.shared_memory)


def _heal_text(entry: HealEntry) -> str:
    """tomli_w would put short tables in an inline array, to which a user could not add a `[[heal]]`."""
    return "\n[[heal]]\n" + tomli_w.dumps({key: value for key, value in vars(entry).items() if value})


def _migrated(entry: EditEntry) -> EditEntry:
    """Before format 3, tiles and warps were changed unasked. A compiler that crashes, and TileLang, have no heal."""
    recipe = entry.recipe
    if entry.is_for_torch_compile:
        is_edit = any("BLOCK_" in name or name.endswith("num_warps") for name in recipe.config)
    else:
        lowered = [name for name, value in recipe.change.items() if int(value or 0) < int(recipe.was[name] or 0)]
        lowers_only_stages = all("num_stages" in name and name in lowered for name in recipe.change)
        is_edit = not (recipe.change and lowers_only_stages)
    return replace(entry, heal_first=is_edit and not recipe.crashes and recipe.language != "tilelang")


def _table_of(entry: EditEntry) -> dict[str, object]:
    place = {"kernel": entry.recipe.kernel, "file": entry.recipe.file, "arch": entry.arch, "triton": entry.version}
    values = {**place, **vars(entry.recipe), "limit": entry.limit or "", "heal_first": entry.heal_first}
    values["note"] = entry.note
    values["language"] = "" if entry.recipe.language == "triton" else entry.recipe.language
    return {key: value for key, value in values.items() if value not in ({}, (), "") and value is not False}
