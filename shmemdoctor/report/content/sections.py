"""Divides a report into sections, for the formats that people read."""

from collections.abc import Sequence
from dataclasses import dataclass

from shmemdoctor.model import Launch, Report, Run
from shmemdoctor.report import words
from shmemdoctor.report.content import matrix, suites, summaries
from shmemdoctor.report.content.matrix import Matrix


@dataclass(frozen=True)
class Finding:
    launch: Launch
    runs: list[Run]
    """The launch came out the same in all of these runs."""
    is_repeat: bool
    """Says whether an earlier finding shows this kernel failing in this way there, with other constants."""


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
    def subject(self) -> str:
        return self.runs[0].subject

    @property
    def compiler(self) -> str:
        return f" with Triton {self.runs[0].triton}" if self.runs[0].triton else ""

    @property
    def verdicts(self) -> list[tuple[str, str]]:
        """Returns each verdict with the devices that have it, and their tally."""
        groups = words.grouped(self.runs, lambda run: (run.verdict, _tally(run)))
        return [
            (runs[0].verdict, f"{words.listed(run.device.name for run in runs)}: {_tally(runs[0])}") for runs in groups
        ]


def sections_of(report: Report, *, verbose: bool = False) -> list[Section]:
    return [_section(runs, verbose) for runs in words.grouped(report.runs, lambda run: (run.subject, run.triton))]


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


def _section(runs: list[Run], verbose: bool) -> Section:
    findings, excused, seen = [], [], set()
    for launch, where in words.findings(runs, all_launches=verbose):
        if launch.ruling and not launch.is_failure and not verbose:
            excused.append(Finding(launch, where, False))
            continue
        kind = launch.kernel, launch.site, words.code_of(launch), *(run.device.label for run in where)
        findings.append(Finding(launch, where, bool(launch.tests) and kind in seen and not verbose))
        seen.add(kind)
    return Section(runs, findings, excused, verbose)


def _tally(run: Run) -> str:
    return f"{summaries.tally(run)}; {suites.tally(run)}" if run.tests else summaries.tally(run)
