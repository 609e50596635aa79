"""Sets what a case's manifest says against what was measured."""

from collections.abc import Iterator, Sequence

from shmemdoctor.known_cases.registry import Case, Expected
from shmemdoctor.model import Expectation, Run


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
