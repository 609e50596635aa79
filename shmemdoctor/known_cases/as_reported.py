"""Sets what was measured against a case's manifest: what it expects, and what its reporter saw."""

from collections.abc import Iterator, Sequence

from packaging.specifiers import SpecifierSet

from shmemdoctor.checking import packages
from shmemdoctor.checking.packages import specifier_of
from shmemdoctor.checking.progress import Progress
from shmemdoctor.errors import UsageError
from shmemdoctor.known_cases.registry import Case, Expected, Reported
from shmemdoctor.model import Comparison, Device, Expectation, Run
from shmemdoctor.protocol import Program, Task


def report_of(case: Case) -> Reported:
    if case.reported is None:
        raise UsageError(f"{case.name} cannot be run as reported: its manifest has no [reported] table")
    return case.reported


def library_paths(reported: Reported, progress: Progress) -> tuple[str, ...]:
    folders = [packages.provide(requirement, progress) for requirement in reported.packages]
    for requirement in reported.built:
        tools, variables = reported.built_with, reported.build_environment
        folders.append(packages.provide(requirement, progress, built_with=tools, environment=variables))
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


def expectations_of(case: Case, runs: Sequence[Run]) -> Iterator[Expectation]:
    for triton in dict.fromkeys(run.triton for run in runs if run.subject == case.name):
        applicable = [expected for expected in case.expected if expected.applies_to(triton)]
        if not applicable:
            yield Expectation(case.name, "", "behaves", "unchecked", f"its manifest says nothing of Triton {triton}")
        for expected in applicable:
            place = (case.name, expected.device.label, triton)
            run = next(run for run in runs if (run.subject, run.device.label, run.triton) == place)
            yield _check(expected, run)
    for run in runs:
        if run.subject == case.name and run.executed:
            wrong = "; ".join(gap.message for gap in run.gaps)
            yield Expectation(case.name, run.device.name, "runs as predicted", "violated" if wrong else "holds", wrong)


def _check(expected: Expected, run: Run) -> Expectation:
    has_fixes = expected.verdict == "fails" and not any(launch.is_refused for launch in run.launches)
    statement = "fails, and its fixes fit" if has_fixes else expected.verdict
    unmeasured = [str(gap) for gap in run.gaps]
    unmeasured += [
        launch.problem.message for launch in run.launches if launch.verdict == "incomplete" and launch.problem
    ]
    if unmeasured:
        died = any(gap.code in ("script-died", "no-launch") for gap in run.gaps)
        return Expectation(run.subject, run.device.name, statement, "violated" if died else "unchecked", unmeasured[0])
    wrong = "; ".join(_violations(expected, run))
    return Expectation(run.subject, run.device.name, statement, "violated" if wrong else "holds", wrong)


def _violations(expected: Expected, run: Run) -> Iterator[str]:
    if run.verdict != expected.verdict:
        yield f"the verdict is {run.verdict}"
    for kernel, verdict in expected.kernels.items():
        verdicts = {launch.verdict for launch in run.launches if launch.kernel == kernel}
        if verdicts != {verdict}:
            yield f"{kernel} should be {verdict}, and is {' and '.join(sorted(verdicts)) or 'never launched'}"
    for launch in run.launches:
        has_remedy = launch.heal or (launch.closest and launch.smallest)
        if launch.verdict == "fails" and not launch.is_refused and not has_remedy:
            yield f"{launch.kernel} has no heal and no working setting"
