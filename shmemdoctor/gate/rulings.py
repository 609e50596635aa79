"""Works out which launches count against a check, given the kernels to ignore, the headroom and the baseline."""

import fnmatch
from collections.abc import Sequence
from dataclasses import replace

from shmemdoctor.errors import suggestion
from shmemdoctor.files.baseline import Entry
from shmemdoctor.gate.matching import earlier_entries
from shmemdoctor.gate.settings import Settings
from shmemdoctor.model import Device, Launch, Notice, Report, Ruling, Run

_NOISE = 1024  # a share of a small need is a few bytes


def ruled(report: Report, settings: Settings, baseline: Sequence[Entry] | None) -> Report:
    kernels = {launch.kernel for run in report.runs for launch in run.launches}
    unused = [
        Notice("unknown-kernel", f"no launched kernel matches {pattern}, which is to be ignored{hint}")
        for pattern in (settings.ignore if kernels else ())
        if not fnmatch.filter(kernels, pattern) and (hint := suggestion(pattern, kernels))
    ]
    return replace(report, runs=tuple(_ruled_run(run, settings, baseline, unused) for run in report.runs))


def _ruled_run(run: Run, settings: Settings, baseline: Sequence[Entry] | None, warnings: Sequence[Notice]) -> Run:
    launches, warnings = [], [*run.warnings, *warnings]
    earlier = earlier_entries(run, baseline) if baseline else [None] * len(run.launches)
    for launch, old in zip(run.launches, earlier, strict=True):
        launches.append(replace(launch, ruling=_ruling(launch, old, run.device, settings, baseline is not None)))
        if old and old.verdict != "fits" and launch.verdict == "fits":
            message = f"{launch.kernel} now fits, and the baseline still excuses its failure"
            warnings.append(Notice("baseline-outdated", message, launch.site, "write the baseline again"))
    return replace(run, launches=tuple(launches), warnings=tuple(dict.fromkeys(warnings)))


def _ruling(launch: Launch, old: Entry | None, device: Device, settings: Settings, has_baseline: bool) -> Ruling | None:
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
