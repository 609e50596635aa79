"""Runs a case as its reporter had it, with the real library at the pinned version, for their GPU."""

from collections.abc import Iterator, Sequence
from typing import Any

from packaging.specifiers import SpecifierSet

from shmemdoctor.errors import UsageError
from shmemdoctor.known_cases.registry import Case, Reported
from shmemdoctor.model import Comparison, Device, Run
from shmemdoctor.protocol import Program, Task
from shmemdoctor.runner import packages
from shmemdoctor.runner.progress import Progress
from shmemdoctor.runner.toolchains import specifier_of


def report_of(case: Case) -> Reported:
    if case.reported is None:
        raise UsageError(f"{case.name} cannot be run as reported: its manifest has no [reported] table")
    return case.reported


def library_paths(reported: Reported, progress: Progress) -> tuple[str, ...]:
    build: dict[str, Any] = {"built_with": reported.built_with, "environment": reported.build_environment}
    folders = [packages.provide(requirement, progress) for requirement in reported.packages]
    folders += [packages.provide(requirement, progress, **build) for requirement in reported.built]
    return tuple(map(str, folders))


def task_for(case: Case, device: Device) -> Task:
    program = Program("script", str(case.reported_script))
    return Task(case.name, program, device, report_of(case).tune)


def comparisons(case: Case, runs: Sequence[Run]) -> Iterator[Comparison]:
    """Compares only on the reporter's architecture and Triton, since elsewhere another figure is no difference."""
    reported = report_of(case)
    versions = SpecifierSet((reported.triton and specifier_of(reported.triton)) or "")
    for run in runs:
        if run.device.arch != reported.device.arch or str(run.triton) not in versions:
            continue
        first = next((launch for launch in run.launches if launch.verdict != "fits"), None)
        message = first.problem.message if first and first.problem else None
        matches: bool | None = None
        if first and first.verdict == "broken":
            matches = bool(reported.error) and reported.error in str(message)
        elif first and first.verdict == "fails":
            matches = (first.required, first.available) == (reported.required, reported.available)
        elif run.verdict == "fits":
            matches = False
        yield Comparison(
            case=case.name,
            device=run.device.name,
            triton=str(run.triton),
            reported_required=reported.required,
            reported_available=reported.available,
            reported_error=reported.error or None,
            verdict=first.verdict if first else run.verdict,
            required=first.required if first else None,
            available=run.device.shared_memory,
            error=message,
            matches=matches,
            way_out=reported.way_out,
        )
