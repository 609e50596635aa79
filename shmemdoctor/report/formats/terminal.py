"""Renders the report as text."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from shmemdoctor.model import CaseNote, Launch, Report, Run
from shmemdoctor.report import View, words
from shmemdoctor.report.content import matrix, summaries
from shmemdoctor.report.content.sections import Section, by_triton, overviews_of, sections_of
from shmemdoctor.report.page import STYLES, Page
from shmemdoctor.report.text import diagnosis, inspection, passages


def render(report: Report, view: View) -> str:
    page = Page(replace(view, verbose=True) if report.command == "reproduce" else view)
    {"scan": _scan, "reproduce": _reproduce, "inspect": _inspect}.get(report.command, _check)(page, report)
    passages.draw_closing(page, report)
    page.blank()
    if any(launch.ruling for run in report.runs for launch in run.launches):
        outcome, text = summaries.outcome(report)
        page.line(
            text, label=(f"check {'is ' * (outcome == 'incomplete')}{outcome}: ", STYLES.get(outcome, "bold green"))
        )
        page.blank()
    for caveat in summaries.caveats(report):
        page.line((caveat, "dim"))
    return page.finish()


def _check(page: Page, report: Report) -> None:
    for section in sections_of(report, verbose=page.view.verbose):
        page.blank()
        page.line((section.subject, "bold"), section.compiler)
        for finding in section.findings:
            passages.draw_finding(page, finding)
        passages.draw_after_findings(page, section, report)
        matrix.draw(page, section.matrix)
        _verdicts(page, section)
    for title, overview in overviews_of(report):
        page.blank()
        page.line((title, "bold"))
        matrix.draw(page, overview)


def _inspect(page: Page, report: Report) -> None:
    for section in sections_of(report):
        page.blank()
        page.line((section.subject, "bold"))
        for run in section.runs:
            if run.launches:
                inspection.draw(page, run)
        passages.draw_notices(page, section.runs)
        _verdicts(page, section)
    page.blank()
    page.line((inspection.LEGEND, "dim"))


def _reproduce(page: Page, report: Report) -> None:
    for case in report.cases:
        _title(page, case)
        page.line((case.source, "dim"))
        own = replace(report, runs=tuple(run for run in report.runs if run.subject == case.name), cases=())
        for runs in _by_triton(page, own):
            for section in sections_of(replace(own, runs=tuple(runs)), verbose=True):
                for finding in section.findings:
                    passages.draw_finding(page, finding)
                passages.draw_after_findings(page, section, own)
                _verdicts(page, section)
        passages.draw_case_note(page, case)


def _by_triton(page: Page, report: Report) -> Iterator[list[Run]]:
    for title, runs in by_triton(report.runs):
        if title:
            page.blank()
            page.line((title, "bold underline"))
        yield runs


def _scan(page: Page, report: Report) -> None:
    for runs in _by_triton(page, report):
        matrix.draw(page, matrix.by_subject(runs))
        _failing_cases(page, report.cases, runs)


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
        passages.draw_notices(page, runs)


def _brief(page: Page, launch: Launch) -> str:
    """Returns a text that is equal for launches whose short entries read the same."""
    entry = Page(page.view)
    diagnosis.draw_fixes(entry, launch, brief=True)
    return f"{launch.kernel} {launch.required} {launch.available} {launch.problem} {launch.observed} {entry.finish()}"


def _title(page: Page, case: CaseNote) -> None:
    page.blank()
    page.line(case.title, label=(f"{case.name}: ", "bold"))


def _verdicts(page: Page, section: Section) -> None:
    page.blank()
    for verdict, tally in section.verdicts:
        page.line(tally, label=(f"{verdict.replace('_', ' ')}: ", STYLES[verdict]))
