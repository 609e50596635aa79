"""The report as text."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from shmemdoctor.model import CaseNote, Expectation, Launch, Portable, Report, Run
from shmemdoctor.report import View, diagnosis, inspection, matrix, versions, words
from shmemdoctor.report.page import STYLES, Page


def render(report: Report, view: View) -> str:
    page = Page(replace(view, verbose=True) if report.command == "reproduce" else view)
    {"scan": _scan, "reproduce": _reproduce, "inspect": _inspect}.get(report.command, _check)(page, report)
    versions.draw(page, report)
    for comparison in report.reported:
        versions.draw_comparison(page, comparison)
    page.blank()
    for caveat in words.caveats(report):
        page.line((caveat, "dim"))
    return page.finish()


def _check(page: Page, report: Report) -> None:
    for runs in words.grouped(report.runs, lambda run: (run.subject, run.triton)):
        page.blank()
        page.line((runs[0].subject, "bold"), f" with Triton {runs[0].triton}" if runs[0].triton else "")
        for launch, where in words.findings(runs, all_launches=page.view.verbose):
            diagnosis.draw(page, launch, where)
        _portable(
            page, [one for one in report.portable if (one.subject, one.triton) == (runs[0].subject, runs[0].triton)]
        )
        _notices(page, runs)
        matrix.draw(page, matrix.by_kernel(runs))
        _verdicts(page, runs)


def _inspect(page: Page, report: Report) -> None:
    page.line((report.runs[0].subject, "bold"))
    for run in report.runs:
        if run.launches:
            inspection.draw(page, run)
    _notices(page, report.runs)
    _verdicts(page, report.runs)
    page.blank()
    page.line((inspection.LEGEND, "dim"))


def _reproduce(page: Page, report: Report) -> None:
    for case in report.cases:
        _title(page, case)
        page.line((case.source, "dim"))
    for runs in _by_triton(page, report):
        for launch, where in words.findings(runs, all_launches=True):
            diagnosis.draw(page, launch, where)
        _portable(page, [one for one in report.portable if one.triton == runs[0].triton])
        _notices(page, runs)
        _verdicts(page, runs)
    page.blank()
    for case in report.cases:
        for label, text in (("cause: ", case.cause), ("fix:   ", case.fix)):
            if text:
                page.line(text, label=(label, "bold"))


def _by_triton(page: Page, report: Report) -> Iterator[list[Run]]:
    """With a heading for each, where there are several."""
    several = len({run.triton for run in report.runs} - {None}) > 1
    groups = words.grouped(report.runs, lambda run: run.triton if several else None)
    for runs in groups:
        if several:
            page.blank()
            page.line((f"Triton {runs[0].triton}" if runs[0].triton else "CUDA C++", "bold underline"))
        yield runs


def _scan(page: Page, report: Report) -> None:
    for runs in _by_triton(page, report):
        matrix.draw(page, matrix.by_subject(runs))
        _failing_cases(page, report.cases, runs)
    _expectations(page, report.expectations)


def _failing_cases(page: Page, cases: Sequence[CaseNote], all_runs: Sequence[Run]) -> None:
    for case in cases:
        runs = [run for run in all_runs if run.subject == case.name]
        if all(run.verdict in ("fits", "not_applicable") for run in runs):
            continue
        _title(page, case)
        for group in words.grouped(words.findings(runs), lambda found: _brief(page, found[0])):
            launch, where = group[0][0], [run for _, alike in group for run in alike]
            if launch.verdict != "fails":
                diagnosis.draw(page, launch, where)
                continue
            need = f"{launch.kernel} needs {words.amount(launch.required, launch.resource)} of {launch.available}"
            need = words.headline(launch, [where[0].device]) if launch.required is None else need
            page.line((f"{words.listed(run.device.name for run in where)}: ", "bold red"), need, indent=2)
            diagnosis.draw_observation(page, launch, where, indent=4)
            diagnosis.draw_fixes(page, launch, brief=True)
        _notices(page, runs)


def _brief(page: Page, launch: Launch) -> str:
    """Equal for launches whose short entries read the same."""
    entry = Page(page.view)
    diagnosis.draw_fixes(entry, launch, brief=True)
    return f"{launch.kernel} {launch.required} {launch.available} {launch.problem} {launch.observed} {entry.finish()}"


def _title(page: Page, case: CaseNote) -> None:
    page.blank()
    page.line(case.title, label=(f"{case.name}: ", "bold"))


def _portable(page: Page, settings: Sequence[Portable]) -> None:
    for portable in settings:
        page.blank()
        page.line(words.portable_text(portable), label=diagnosis.HELP if portable.setting else diagnosis.NOTE)


def _notices(page: Page, runs: Sequence[Run]) -> None:
    notices = [("gap", gap, run) for run in runs for gap in run.gaps]
    notices += [("warning", warning, run) for run in runs for warning in run.warnings]
    for group in words.grouped(notices, lambda entry: entry[:2]):
        kind, notice, _ = group[0]
        where = f" (on {words.listed(run.device.name for *_, run in group)})" if len(group) < len(runs) else ""
        page.blank()
        page.line((notice.message, "bold"), where, label=(f"{kind}[{notice.code}]: ", "bold yellow"))
        if notice.site:
            page.line(words.short_site(notice.site), indent=2, label=diagnosis.ARROW)
        if notice.advice:
            page.line(notice.advice, indent=2, label=diagnosis.HELP)


def _verdicts(page: Page, runs: Sequence[Run]) -> None:
    page.blank()
    for group in words.grouped(runs, lambda run: (run.verdict, words.tally(run))):
        where = words.listed(run.device.name for run in group)
        verdict = group[0].verdict
        page.line(f"{where}: {words.tally(group[0])}", label=(f"{verdict.replace('_', ' ')}: ", STYLES[verdict]))


def _expectations(page: Page, expectations: Sequence[Expectation]) -> None:
    if not expectations:
        return
    page.blank()
    for found in expectations:
        if found.outcome != "holds":
            claim = f"{found.case}{f' on {found.device}' if found.device else ''} ({found.statement}): {found.detail}"
            page.line(claim, label=(f"{found.outcome}: ", "bold red" if found.outcome == "violated" else "yellow"))
    holding = sum(found.outcome == "holds" for found in expectations)
    style = "bold green" if holding == len(expectations) else "bold red"
    page.line((f"smoke: {holding} of {words.count(len(expectations), 'expectation')} hold", style))
