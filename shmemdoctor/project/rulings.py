"""Works out which launches count against a check, given the kernels to ignore, the headroom and the baseline."""

import fnmatch
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

from packaging.version import InvalidVersion, Version

from shmemdoctor.errors import suggestion
from shmemdoctor.model import Device, Launch, Notice, Report, Ruling, Run
from shmemdoctor.project.settings import Settings
from shmemdoctor.store.baseline import BaselineEntry, entries_of

_NOISE = 1024  # a share of a small need is a few bytes


def ruled(report: Report, settings: Settings, baseline: Sequence[BaselineEntry] | None) -> Report:
    kernels = {launch.kernel for run in report.runs for launch in run.launches}
    unused = []
    for pattern in settings.ignore if kernels else ():
        hint = "" if fnmatch.filter(kernels, pattern) else suggestion(pattern, kernels)
        if hint:
            message = f"no launched kernel matches {pattern}, which is to be ignored{hint}"
            unused.append(Notice("unknown-kernel", message))
    return replace(report, runs=tuple(_ruled_run(run, settings, baseline, unused) for run in report.runs))


def counts_at_once(report: Report, settings: Settings, baseline: Sequence[BaselineEntry] | None) -> bool:
    """Tells whether a failure is sure to count, before the launches that follow it are known."""
    kernels = {launch.kernel for run in report.runs for launch in run.launches}
    if any(entry.kernel in kernels and entry.verdict != "fits" for entry in baseline or ()):
        return False  # which entry stands for a changed launch depends on all the others
    return ruled(report, settings, baseline).has_failure


def _ruled_run(
    run: Run, settings: Settings, baseline: Sequence[BaselineEntry] | None, warnings: Sequence[Notice]
) -> Run:
    launches, warnings = [], [*run.warnings, *warnings]
    earlier = _earlier_entries(run, baseline) if baseline else [None] * len(run.launches)
    for launch, old in zip(run.launches, earlier, strict=True):
        launches.append(replace(launch, ruling=_ruling(launch, old, run.device, settings, baseline is not None)))
        if old and old.verdict != "fits" and launch.verdict == "fits":
            message = f"{launch.kernel} now fits, and the baseline still excuses its failure"
            warnings.append(Notice("baseline-outdated", message, launch.site, "write the baseline again"))
    return replace(run, launches=tuple(launches), warnings=tuple(dict.fromkeys(warnings)))


def _ruling(
    launch: Launch, old: BaselineEntry | None, device: Device, settings: Settings, has_baseline: bool
) -> Ruling | None:
    if pattern := next((one for one in settings.ignore if fnmatch.fnmatchcase(launch.kernel, one)), None):
        return Ruling("ignored", f"the settings ignore {pattern}")
    if launch.verdict == "incomplete":
        return None
    before, after = old.bytes if old else None, launch.least_shared
    change = f"{before} B in the baseline, {after} B now" if before is not None and after is not None else ""
    is_failing = launch.verdict != "fits"
    if is_failing and not has_baseline:
        return None
    if is_failing and not (old and (old.verdict, old.resource) == (launch.verdict, launch.resource)):
        former = "it used to fit" if old and old.verdict == "fits" else "it used to fail in another way"
        was = former if old else "the baseline does not have this launch"
        return Ruling("new", f"{was}: {change}" if change else was, before, after)
    if before is not None and after is not None and after - before > _allowed_growth(before, settings):
        return Ruling("grown", f"{change}: {after - before:+} B, where {settings.max_growth} is allowed", before, after)
    if is_failing:
        detail = f": {change}" if before != after and change else ""
        return Ruling("known", f"the baseline has this failure{detail}", before, after)
    headroom = settings.headroom.of(device.shared_memory)
    if after is None or after <= device.shared_memory - headroom:
        return None
    short = f"it leaves {device.shared_memory - after} B free, and the headroom is {headroom} B"
    if before is not None and before > device.shared_memory - headroom:
        return Ruling("known", f"{short}; the baseline has that", before, after)
    return Ruling("tight", f"{short}; {change}" if change else short, before, after)


def _allowed_growth(before: int, settings: Settings) -> int:
    growth = settings.max_growth
    return max(growth.of(before), _NOISE if growth.is_percent and growth.number else 0)


def _earlier_entries(run: Run, baseline: Sequence[BaselineEntry]) -> list[BaselineEntry | None]:
    """Returns what each launch was in the baseline, also where its tiles have changed since.

    An entry stands for one changed launch at most, and only if its own is gone.
    """
    by_lineage: dict[tuple[str, ...], list[BaselineEntry]] = defaultdict(list)
    for entry in _comparable(run, baseline):
        by_lineage[entry.lineage].append(entry)
    now = entries_of(run)
    options = [by_lineage[entry.lineage] for entry in now]
    found = [
        min((old for old in olds if old.launch == new.launch), key=lambda old: _distance(new, old), default=None)
        for new, olds in zip(now, options, strict=True)
    ]
    pairs = [
        (_distance(new, old), index, old)
        for index, new in enumerate(now)
        if found[index] is None
        for old in options[index]
        if not set(old.origins).isdisjoint(new.origins)
    ]
    taken = set(found)
    for _, index, old in sorted(pairs, key=lambda pair: pair[:2]):
        if found[index] is None and old not in taken:
            found[index] = old
            taken.add(old)
    return found


def _distance(new: BaselineEntry, old: BaselineEntry) -> tuple[int, bool, bool, int]:
    """In doubt, a launch is taken for one that used to fit, so that no failure is excused by mistake."""
    differences = len(set(new.launch.split()) ^ set(old.launch.split()))
    is_unchanged = not differences and (new.verdict, new.bytes) == (old.verdict, old.bytes)
    return differences, not is_unchanged, old.verdict != "fits", abs((new.bytes or 0) - (old.bytes or 0))


def _comparable(run: Run, baseline: Sequence[BaselineEntry]) -> Iterator[BaselineEntry]:
    """A Triton that the baseline does not know is compared with the newest that it does."""
    entries = [entry for entry in baseline if entry.arch == run.device.arch]
    versions = {entry.triton for entry in entries}
    triton = run.triton if run.triton in versions else max(versions, key=_version, default=None)
    return (entry for entry in entries if entry.triton == triton)


def _version(text: str) -> Version:
    try:
        return Version(text)
    except InvalidVersion:
        return Version("0")
