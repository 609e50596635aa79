"""Renders the report as text."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from shmemdoctor.model import CaseNote, Launch, Report, Run
from shmemdoctor.report import View, words
from shmemdoctor.report.content import matrix, summaries
from shmemdoctor.report.content.findings import Variant, answer_of, findings_of
from shmemdoctor.report.content.sections import Section, by_triton, overviews_of, sections_of
from shmemdoctor.report.page import STYLES, Page
from shmemdoctor.report.text import diagnosis, inspection, passages


def render(report: Report, view: View) -> str:
    page = Page(view)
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
        passages.draw_overview(page, section)
        for finding in section.findings:
            diagnosis.draw(page, finding, with_command=not section.overview)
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
            for section in sections_of(replace(own, runs=tuple(runs)), verbose=page.view.verbose, all_launches=True):
                for finding in section.findings:
                    diagnosis.draw(page, finding, with_command=False, is_case=True)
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
        for case in report.cases:
            _case(page, case, [run for run in runs if run.subject == case.name])
    page.blank()
    if not page.view.verbose and any(_is_unsearched(one) for run in report.runs for one in run.launches):
        page.line("A usual fix is the case's own advice, and was not compiled in this scan.")
    page.line("To measure a case's fix for a GPU, and see where its memory goes:")
    page.verbatim("  ", ("shmemdoctor reproduce CASE --device GPU", "cyan"))


def _is_unsearched(launch: Launch) -> bool:
    return launch.verdict == "fails" and launch.search == "skipped"


def _case(page: Page, case: CaseNote, runs: Sequence[Run]) -> None:
    if all(run.verdict in ("fits", "not_applicable") for run in runs):
        return
    _title(page, case)
    findings = findings_of(runs)
    unsearched = [one for one in findings if _is_unsearched(one.launch)]
    if unsearched and not page.view.verbose:
        findings = [one for one in findings if all(one is not other for other in unsearched)]
        page.line(case.fix or "The case does not describe one.", indent=2, label=("usual fix: ", "bold green"))
    for finding in findings:
        if finding.launch.verdict != "fails" or page.view.verbose:
            diagnosis.draw(page, finding, with_command=False)
            continue
        for alike in words.grouped(finding.deciding, lambda one: answer_of(one.launch)):
            where = Variant(alike[0].launch, [run for one in alike for run in one.runs])
            page.line((f"{where.names}: ", STYLES["fails"]), answer_of(where.launch), indent=2, hang=4)
        for variant in finding.variants:
            diagnosis.draw_observation(page, *variant, indent=4)
    passages.draw_notices(page, runs if page.view.verbose else [replace(run, warnings=()) for run in runs])


def _title(page: Page, case: CaseNote) -> None:
    page.blank()
    page.line(case.title, label=(f"{case.name}: ", "bold"))


def _verdicts(page: Page, section: Section) -> None:
    page.blank()
    for verdict, tally in section.verdicts:
        page.line(tally, label=(f"{verdict.replace('_', ' ')}: ", STYLES[verdict]))
