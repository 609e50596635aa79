"""Joins what was found apart: by the workers of a suite, or by the jobs that each saved a report."""

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import replace
from typing import TypeVar

from shmemdoctor.analysis.verdicts import run_verdict
from shmemdoctor.model import Launch, Notice, Report, Run

T = TypeVar("T")
Tested = TypeVar("Tested", Launch, Notice)
_WORST_LAST = ("skipped", "finished", "stopped")


def merged_notices(notices: Iterable[Notice]) -> tuple[Notice, ...]:
    return tuple(replace(notice, tests=tuple(sorted(notice.tests))) for notice in _with_all_tests(notices))


def merged_reports(reports: Sequence[Report]) -> Report:
    """Runs of one subject, device and Triton become one, which has the launches and gaps of them all."""
    groups: dict[Hashable, list[Run]] = {}
    for run in (run for report in reports for run in report.runs):
        arguments = () if run.tests else run.arguments
        groups.setdefault((run.subject, arguments, run.device.label, run.triton), []).append(run)
    runs = [_merged_runs(group) for group in groups.values()]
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
    items = [item for run in runs for item in run.tests]
    worst = {item.id: item for item in sorted(items, key=lambda item: _WORST_LAST.index(item.end))}
    return replace(
        runs[0],
        verdict=run_verdict(launches, gaps),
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
    alike: dict[str, list[Tested]] = {}
    for record in records:
        alike.setdefault(repr(replace(record, tests=())), []).append(record)
    return tuple(
        replace(group[0], tests=tuple(dict.fromkeys(test for one in group for test in one.tests)))
        for group in alike.values()
    )


def distinct(records: Iterable[T]) -> tuple[T, ...]:
    listed = list(records)
    return tuple(record for index, record in enumerate(listed) if record not in listed[:index])
