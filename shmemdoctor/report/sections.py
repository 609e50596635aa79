"""How a report is divided, in the formats that people read."""

from dataclasses import dataclass

from shmemdoctor.model import Launch, Report, Run
from shmemdoctor.report import matrix, suites, summaries, words
from shmemdoctor.report.matrix import Matrix


@dataclass(frozen=True)
class Finding:
    launch: Launch
    runs: list[Run]
    """All in which it came out the same."""
    is_repeat: bool
    """Whether an earlier finding shows this kernel failing in this way there, with other constants."""


@dataclass(frozen=True)
class Section:
    """One subject with one Triton, on all its devices."""

    runs: list[Run]
    matrix: Matrix
    findings: list[Finding]
    excused: list[Finding]

    @property
    def subject(self) -> str:
        return self.runs[0].subject

    @property
    def compiler(self) -> str:
        return f" with Triton {self.runs[0].triton}" if self.runs[0].triton else ""

    @property
    def verdicts(self) -> list[tuple[str, str]]:
        """Each with the devices that have it, and their tally."""
        groups = words.grouped(self.runs, lambda run: (run.verdict, _tally(run)))
        return [
            (runs[0].verdict, f"{words.listed(run.device.name for run in runs)}: {_tally(runs[0])}") for runs in groups
        ]


def sections_of(report: Report, *, verbose: bool = False) -> list[Section]:
    return [_section(runs, verbose) for runs in words.grouped(report.runs, lambda run: (run.subject, run.triton))]


def overviews_of(report: Report) -> list[tuple[str, Matrix]]:
    """Subjects by devices: the cases of a scan, or the values of a sweep. Each with its title."""
    if report.command == "scan":
        several = len({run.triton for run in report.runs} - {None}) > 1
        groups = words.grouped(report.runs, lambda run: run.triton if several else None)
        return [
            (f"Triton {runs[0].triton}" if several and runs[0].triton else "Cases", matrix.by_subject(runs))
            for runs in groups
        ]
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
    return Section(runs, matrix.by_kernel(runs, verbose=verbose), findings, excused)


def _tally(run: Run) -> str:
    return f"{summaries.tally(run)}; {suites.tally(run)}" if run.tests else summaries.tally(run)
