"""Divides a report into sections, for the formats that people read."""

from collections.abc import Sequence
from dataclasses import dataclass

from shmemdoctor.model import Report, Run
from shmemdoctor.report import words
from shmemdoctor.report.content import matrix, suites, summaries
from shmemdoctor.report.content.findings import Finding, findings_of
from shmemdoctor.report.content.matrix import Matrix


@dataclass(frozen=True)
class Section:
    """Describes one subject with one Triton, on all its devices."""

    runs: list[Run]
    findings: list[Finding]
    excused: list[Finding]
    verbose: bool

    @property
    def matrix(self) -> Matrix:
        return matrix.by_kernel(self.runs, verbose=self.verbose)

    @property
    def overview(self) -> list[Finding]:
        """Returns the failures, where there are enough for a list of them to help."""
        failures = [one for one in self.findings if one.launch.verdict in ("fails", "broken")]
        return failures if len(failures) > 1 else []

    @property
    def subject(self) -> str:
        return self.runs[0].subject

    @property
    def compiler(self) -> str:
        return f" with {summaries.compilers(self.runs)}" if self.runs[0].triton else ""

    @property
    def verdicts(self) -> list[tuple[str, str]]:
        """Returns each verdict with the devices that have it, and their tally."""
        groups = words.grouped(self.runs, lambda run: (run.verdict, _tally(run)))
        return [
            (runs[0].verdict, f"{words.listed(run.device.name for run in runs)}: {_tally(runs[0])}") for runs in groups
        ]


def sections_of(report: Report, *, verbose: bool = False, all_launches: bool = False) -> list[Section]:
    groups = words.grouped(report.runs, lambda run: (run.subject, run.triton))
    return [_section(runs, report, verbose, all_launches) for runs in groups]


def by_triton(runs: Sequence[Run]) -> list[tuple[str | None, list[Run]]]:
    """Groups the runs by Triton version, with a title for each group where there are several."""
    if len({run.triton for run in runs} - {None}) < 2:
        return [(None, list(runs))] if runs else []
    groups = words.grouped(runs, lambda run: run.triton)
    return [(f"Triton {group[0].triton}" if group[0].triton else "CUDA C++", group) for group in groups]


def overviews_of(report: Report) -> list[tuple[str, Matrix]]:
    """Returns titled tables of subjects by devices, for the cases of a scan or the values of a sweep."""
    if report.command == "scan":
        return [(title or "Cases", matrix.by_subject(runs)) for title, runs in by_triton(report.runs)]
    groups = words.grouped((run for run in report.runs if run.sweep), lambda run: (run.program, run.triton))
    return [(f"Sweep of {runs[0].program} with Triton {runs[0].triton}", matrix.by_sweep(runs)) for runs in groups]


def _section(runs: list[Run], report: Report, verbose: bool, all_launches: bool) -> Section:
    portable = [one for one in report.portable if (one.subject, one.triton) == (runs[0].subject, runs[0].triton)]
    findings, excused = list[Finding](), list[Finding]()
    for finding in findings_of(runs, portable, all_launches=verbose or all_launches):
        is_excused = finding.launch.ruling and not finding.launch.is_failure and not verbose
        (excused if is_excused else findings).append(finding)
    return Section(runs, findings, excused, verbose)


def _tally(run: Run) -> str:
    return f"{summaries.tally(run)}; {suites.tally(run)}" if run.tests else summaries.tally(run)
