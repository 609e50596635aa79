"""The baseline file: what each launch needed. One sorted line a launch, with no folder or line number."""

import hashlib
import json
import os
import re
from collections.abc import Iterable, Sequence
from dataclasses import astuple, dataclass, replace
from pathlib import Path

from shmemdoctor.errors import UsageError
from shmemdoctor.model import Launch, LaunchVerdict, Report, Resource, Run
from shmemdoctor.model.codec import DecodeError, decode, encode
from shmemdoctor.projects import without_checkout
from shmemdoctor.textfiles import read_json, write_atomically

FORMAT = 1
_MARK = "shmemdoctor_baseline"


@dataclass(frozen=True)
class Entry:
    kernel: str
    file: str
    arch: str
    triton: str
    dtypes: str
    launch: str
    """Its constexprs and setting, and digests of the rest, as words."""
    verdict: LaunchVerdict
    resource: Resource | None
    bytes: int | None
    origin: str
    """The script with its arguments, or the first test, that makes it."""

    @property
    def key(self) -> tuple[str, ...]:
        return self.kernel, self.file, self.arch, self.triton, self.dtypes, self.launch


@dataclass(frozen=True)
class _Document:
    launches: tuple[Entry, ...]


def entry_of(launch: Launch, run: Run) -> Entry:
    settings = sorted(json.dumps(config.setting, sort_keys=True) for config in launch.configs)
    values = {
        **launch.constants,
        **(launch.configs[0].setting if len(settings) == 1 else {"configs": _digest(settings)}),
    }
    words = (re.sub(r"\s| at 0x[0-9a-f]+", "", f"{name}={value}") for name, value in values.items())
    return Entry(
        kernel=launch.kernel,
        file=os.path.basename((launch.definition or "").rpartition(":")[0]),
        arch=run.device.arch,
        triton=run.triton or "",
        dtypes=" ".join(launch.dtypes),
        launch=" ".join((*words, f"signature={launch.signature}")),
        verdict=launch.verdict,
        resource=launch.resource,
        bytes=launch.least_shared,
        origin=min(origins_of(launch, run)),
    )


def origins_of(launch: Launch, run: Run) -> Sequence[str]:
    return launch.tests or [_script_of(run)]


def _script_of(run: Run) -> str:
    return run.subject if run.tests else " ".join((run.program or run.subject, *map(without_checkout, run.arguments)))


def read_baseline(path: Path) -> tuple[Entry, ...]:
    if not path.exists():
        raise UsageError(f"there is no baseline {path}; make it with --write-baseline")
    document = read_json(path)
    version = document.get(_MARK) if isinstance(document, dict) else None
    if version is None:
        raise UsageError(f"{path} is not a baseline: it has no {_MARK!r}")
    if version != FORMAT:
        raise UsageError(f"{path} has format {version!r}, and this shmemdoctor reads baselines up to format {FORMAT}")
    try:
        return decode(_Document, document, "the baseline").launches
    except DecodeError as error:
        raise UsageError(f"{path} is damaged: {error}") from None


def existing_baseline(path: Path) -> tuple[Entry, ...]:
    """Refuses a file that holds anything else, so that it is never overwritten."""
    return read_baseline(path) if path.is_file() and path.stat().st_size else ()


def write_baseline(report: Report, path: str | Path) -> int:
    """Records the report's launches, and keeps the file's entries for what it did not check. Returns how many."""
    path = Path(path)
    fresh = [entry_of(launch, run) for run in report.runs for launch in run.launches if launch.verdict != "incomplete"]
    checked = {(run.device.arch, run.triton, origin) for run in report.runs for origin in _wholly_checked(run)}
    keys = {entry.key for entry in fresh}
    kept = [
        entry
        for entry in existing_baseline(path)
        if entry.key not in keys and (entry.arch, entry.triton, entry.origin) not in checked
    ]
    ordered = sorted([*kept, *fresh], key=lambda entry: tuple(map(str, astuple(entry))))
    entries = {replace(entry, origin=""): entry for entry in reversed(ordered)}  # the first origin stands for all
    lines = ",\n".join(f"  {json.dumps(encode(entry))}" for entry in reversed(entries.values()))
    write_atomically(path, f'{{"{_MARK}": {FORMAT}, "launches": [\n{lines}\n]}}\n')
    return len({entry.key for entry in fresh})


def _wholly_checked(run: Run) -> Iterable[str]:
    if run.is_complete:
        yield _script_of(run)
    doubts = [gap.tests for gap in run.gaps]
    doubts += [launch.tests for launch in run.launches if launch.verdict == "incomplete"]
    if all(doubts):
        doubted = {test for doubt in doubts for test in doubt}
        yield from (item.id for item in run.tests if item.end == "finished" and item.id not in doubted)


def _digest(texts: Sequence[str]) -> str:
    return hashlib.sha256("\n".join(texts).encode()).hexdigest()[:8]
