"""Reads and writes the baseline, which has one sorted line for each launch, with no folder or line number."""

import json
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from shmemdoctor.errors import UsageError
from shmemdoctor.model import Launch, LaunchVerdict, Report, Resource, Run
from shmemdoctor.model.codec import DecodeError, decode, encode
from shmemdoctor.model.launch import with_repeats
from shmemdoctor.store.files import read_json, updating, write_text
from shmemdoctor.store.paths import without_checkout
from shmemdoctor.store.redaction import Redaction
from shmemdoctor.system.digests import digest

FORMAT = 1
_MARK = "shmemdoctor_baseline"


@dataclass(frozen=True)
class BaselineEntry:
    kernel: str
    module: str
    arch: str
    triton: str
    dtypes: str
    launch: str
    """These words hold its constexprs and its setting, and digests of the rest."""
    verdict: LaunchVerdict
    resource: Resource | None
    bytes: int | None
    origins: tuple[str, ...]
    """These scripts, with their arguments, or these tests make it. A launch that fits keeps only the first."""
    language: str = "triton"

    @property
    def lineage(self) -> tuple[str, str, str]:
        return self.kernel, self.module, self.dtypes

    @property
    def key(self) -> tuple[str, ...]:
        return *self.lineage, self.arch, self.triton, self.launch, self.language


@dataclass(frozen=True)
class _Document:
    launches: tuple[BaselineEntry, ...]


def entries_of(run: Run) -> list[BaselineEntry]:
    """Returns an entry for each launch. Two that read alike, such as kernels from one factory, are numbered."""
    script = _script_of(run)
    entries = (_entry_of(launch, run, script) for launch in run.launches)
    return [
        replace(entry, launch=f"{entry.launch} #{earlier + 1}") if earlier else entry
        for entry, earlier in with_repeats(entries, lambda entry: entry.key)
    ]


def _entry_of(launch: Launch, run: Run, script: str) -> BaselineEntry:
    identity = launch.identity
    kernel, module, dtypes = identity.lineage
    if len(identity.settings) == 1:
        setting = identity.settings[0]
    else:
        configs = sorted(json.dumps(one, sort_keys=True) for one in identity.settings)
        setting = {"configs": digest("\n".join(configs))[:8]}
    values = identity.constants | setting
    words = (re.sub(r"\s| at 0x[0-9a-f]+", "", f"{name}={value}") for name, value in values.items())
    return BaselineEntry(
        kernel=kernel,
        module=module,
        arch=run.device.arch,
        triton=run.triton or "",
        dtypes=dtypes,
        launch=" ".join((*words, f"signature={identity.signature}")),
        verdict=launch.verdict,
        resource=launch.resource,
        bytes=launch.least_shared,
        origins=launch.tests or (script,),
        language=launch.language,
    )


def _script_of(run: Run) -> str:
    words = (run.program or run.subject, *map(without_checkout, run.arguments))
    return run.subject if run.tests else _without_secrets(" ".join(words))


def read_baseline(path: Path) -> tuple[BaselineEntry, ...]:
    if not path.exists():
        raise UsageError(f"there is no baseline {path}; make it with --write-baseline")
    document = read_json(path)
    version = document.get(_MARK) if isinstance(document, dict) else None
    if version is None:
        raise UsageError(f"{path} is not a baseline: it has no {_MARK!r}")
    if version != FORMAT:
        raise UsageError(f"{path} has format {version!r}, and this shmemdoctor reads baselines up to format {FORMAT}")
    try:
        entries = decode(_Document, document, "the baseline").launches
    except DecodeError as error:
        raise UsageError(f"{path} is damaged: {error}") from None
    return tuple(replace(entry, origins=tuple(map(_without_secrets, entry.origins))) for entry in entries)


def _without_secrets(origin: str) -> str:
    """Version 0.1 wrote commands as they were given. A test's name stays as it is."""
    return origin if "::" in origin.partition(" ")[0] else Redaction().line(origin)


def existing_baseline(path: Path) -> tuple[BaselineEntry, ...]:
    """Refuses a file that holds anything else, so that it is never overwritten."""
    return read_baseline(path) if path.is_file() and path.stat().st_size else ()


def write_baseline(report: Report, path: str | Path) -> int:
    """Records the report's launches, and keeps the file's entries for what it did not check. Returns how many."""
    path = Path(path)
    fresh = [entry for run in report.runs for entry in entries_of(run) if entry.verdict != "incomplete"]
    with updating(path):
        entries = _merged(fresh, existing_baseline(path), report)
        lines = ",\n".join(sorted(f"  {json.dumps(_stored(entry))}" for entry in entries))
        write_text(path, f'{{"{_MARK}": {FORMAT}, "launches": [\n{lines}\n]}}\n')
    return len({entry.key for entry in fresh})


def _stored(entry: BaselineEntry) -> dict[str, object]:
    """Triton goes unsaid, so that writing an older file again leaves its lines as they are."""
    return {key: value for key, value in encode(entry).items() if (key, value) != ("language", "triton")}


def _merged(fresh: Sequence[BaselineEntry], stored: Sequence[BaselineEntry], report: Report) -> list[BaselineEntry]:
    checked = {(run.device.arch, run.triton, origin) for run in report.runs for origin in _wholly_checked(run)}
    keys = {entry.key for entry in fresh}
    origins: dict[BaselineEntry, set[str]] = {}
    for entry in fresh:
        origins.setdefault(replace(entry, origins=()), set()).update(entry.origins)
    for entry in stored:
        unchecked = {one for one in entry.origins if (entry.arch, entry.triton, one) not in checked}
        bare = replace(entry, origins=())
        if unchecked and (bare in origins or entry.key not in keys):
            origins.setdefault(bare, set()).update(unchecked)
    return [replace(e, origins=tuple(sorted(own)[: 1 if e.verdict == "fits" else None])) for e, own in origins.items()]


def _wholly_checked(run: Run) -> Iterable[str]:
    if run.is_complete:
        yield _script_of(run)
    doubts = [gap.tests for gap in run.gaps]
    doubts += [launch.tests for launch in run.launches if launch.verdict == "incomplete"]
    if all(doubts):
        doubted = {test for doubt in doubts for test in doubt}
        yield from (item.id for item in run.tests if item.end == "finished" and item.id not in doubted)
