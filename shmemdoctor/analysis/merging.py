"""Joins what was found apart: a line's launches, their options, saved reports, and the runs of several Tritons."""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import TypeVar

from shmemdoctor.analysis.verdicts import run_verdict
from shmemdoctor.model import Launch, Notice, Report, Run, Setting, VersionChange
from shmemdoctor.model.launch import grouped, with_repeats

T = TypeVar("T")
Tested = TypeVar("Tested", Launch, Notice)
_WORST_LAST = ("skipped", "finished", "stopped")
_TORCH = {"2.1": "2.1", "2.2": "2.2", "2.3": "2.3", "3.0": "2.4", "3.1": "2.5", "3.2": "2.6", "3.3": "2.7"}
_TORCH |= {"3.4": "2.8", "3.5": "2.9", "3.6": "2.10/2.11", "3.7": "2.12/2.13", "3.8": "2.14", "3.9": "2.15/2.16"}


def families(launches: Iterable[Launch]) -> list[list[Launch]]:
    return grouped(launches, lambda launch: launch.identity.family)


def weight_of(launch: Launch) -> tuple[bool, int]:
    """Orders a family. Its launches share one setting in the source, so the largest that fails decides."""
    return needs_change(launch), math.prod(launch.grid)


def needs_change(launch: Launch) -> bool:
    return launch.verdict in ("fails", "broken") and not (launch.ruling and launch.ruling.outcome == "ignored")


def merged_notices(notices: Iterable[Notice]) -> tuple[Notice, ...]:
    return tuple(replace(notice, tests=tuple(sorted(notice.tests))) for notice in _with_all_tests(notices))


def merged_reports(reports: Sequence[Report]) -> Report:
    """Runs of one subject, device and Triton become one, which has the launches and gaps of them all."""
    every = (run for report in reports for run in report.runs)
    groups = grouped(every, lambda run: (run.subject, () if run.tests else run.arguments, run.device.label, run.triton))
    runs = [_merged_runs(group) for group in groups]
    commands = {report.command for report in reports}
    return Report(
        runs=tuple(_told_apart(run, runs) for run in runs),
        command=commands.pop() if len(commands) == 1 else "check",
        cases=distinct(one for report in reports for one in report.cases),
        expectations=distinct(one for report in reports for one in report.expectations),
        # A setting for all of one report's devices says nothing of another report's.
        portable=reports[0].portable if len(runs) == len(reports[0].runs) else (),
        versions=distinct(one for report in reports for one in report.versions),
        reported=distinct(one for report in reports for one in report.reported),
    )


def _merged_runs(runs: Sequence[Run]) -> Run:
    if len(distinct(replace(run, compilations=0) for run in runs)) == 1:
        return runs[0]
    launches = _with_all_tests(launch for run in runs for launch in run.launches)
    gaps = merged_notices(gap for run in runs for gap in run.gaps if gap.code != "no-launch" or not launches)
    coverage = next((run.coverage for run in runs if run.coverage and run.coverage.refusal), runs[0].coverage)
    items = [item for run in runs for item in run.tests]
    worst = {item.id: item for item in sorted(items, key=lambda item: _WORST_LAST.index(item.end))}
    return replace(
        runs[0],
        verdict=run_verdict(launches, gaps, coverage),
        coverage=coverage,
        executed=all(run.executed for run in runs),
        exhaustive=all(run.exhaustive for run in runs),
        gaps=gaps,
        warnings=merged_notices(warning for run in runs for warning in run.warnings),
        launches=launches,
        compilations=sum(run.compilations for run in runs),
        tests=tuple({item.id: worst[item.id] for item in items}.values()),
    )


def _told_apart(run: Run, runs: Sequence[Run]) -> Run:
    has_twin = any(other.subject == run.subject and other.arguments != run.arguments for other in runs)
    return replace(run, subject=" ".join((run.subject, *run.arguments))) if has_twin and not run.tests else run


def _with_all_tests(records: Iterable[Tested]) -> tuple[Tested, ...]:
    alike = grouped(records, lambda record: repr(replace(record, tests=())))
    return tuple(
        replace(group[0], tests=tuple(dict.fromkeys(test for one in group for test in one.tests))) for group in alike
    )


def distinct(records: Iterable[T]) -> tuple[T, ...]:
    listed = list(records)
    return tuple(record for index, record in enumerate(listed) if record not in listed[:index])


def merged_options(settings: Iterable[Setting]) -> Setting:
    """Joins the options that several kernels need of one call.

    Of two sizes the lesser holds, since every fix makes something smaller. More warps spill less.
    """
    result: Setting = {}
    for name, value in (pair for setting in settings for pair in setting.items()):
        known = result.get(name)
        choose = max if name.endswith("num_warps") else min
        result[name] = choose(known, value) if type(known) is int and type(value) is int else value
    return result


def torch_pinning(triton: str | None) -> str | None:
    return _TORCH.get(".".join(str(triton).split(".")[:2]))


def numbered(run: Run) -> dict[str, Launch]:
    """Returns a run's launches by the kernel's name. A second launch of one kernel is `kernel #2`."""
    return {
        f"{launch.kernel} #{earlier + 1}" if earlier else launch.kernel: launch
        for launch, earlier in with_repeats(run.launches, lambda launch: launch.kernel)
    }


def version_changes(runs: Sequence[Run]) -> Iterator[VersionChange]:
    """Yields where a launch starts or stops fitting. `runs` are in the order of their Triton."""
    histories: dict[tuple[str, str, str], list[tuple[Run, Launch]]] = {}
    for run in runs:
        for name, launch in numbered(run).items():
            if launch.verdict != "incomplete":
                histories.setdefault((run.subject, run.device.name, name), []).append((run, launch))
    for (subject, device, kernel), history in histories.items():
        for (old_run, old), (new_run, new) in itertools.pairwise(history):
            if (old.verdict == "fits") != (new.verdict == "fits"):
                working = new_run if new.verdict == "fits" else old_run
                yield VersionChange(
                    subject=subject,
                    device=device,
                    kernel=kernel,
                    change="starts_fitting" if new.verdict == "fits" else "stops_fitting",
                    before=str(old_run.triton),
                    after=str(new_run.triton),
                    fix=str(working.triton),
                    torch=torch_pinning(working.triton),
                    fixes_run=working.verdict == "fits",
                )
