"""Draws the parts of the text report that the Markdown and the HTML quote."""

from collections.abc import Sequence

from shmemdoctor.model import CaseNote, Expectation, Portable, Report, Run
from shmemdoctor.report import words
from shmemdoctor.report.content.sections import Finding, Section
from shmemdoctor.report.page import ARROW, HELP, NOTE, STYLES, Page
from shmemdoctor.report.text import diagnosis, versions

_MOST_NOTICES = 30


def draw_finding(page: Page, finding: Finding) -> None:
    diagnosis.draw(page, finding.launch, finding.runs, brief=finding.is_repeat)


def draw_after_findings(page: Page, section: Section, report: Report) -> None:
    _draw_excused(page, section.excused)
    own = section.subject, section.runs[0].triton
    draw_portable(page, [one for one in report.portable if (one.subject, one.triton) == own])
    draw_notices(page, section.runs)
    for case in report.cases if report.command != "scan" else ():
        if case.name == section.subject:
            draw_case_note(page, case)


def draw_closing(page: Page, report: Report) -> None:
    _draw_expectations(page, report.expectations)
    versions.draw(page, report)
    for comparison in report.reported:
        versions.draw_comparison(page, comparison)


def draw_case_note(page: Page, case: CaseNote) -> None:
    page.blank()
    for label, text in (("cause: ", case.cause), ("fix:   ", case.fix)):
        if text:
            page.line(text, label=(label, "bold"))


def draw_portable(page: Page, settings: Sequence[Portable]) -> None:
    for portable in settings:
        page.blank()
        page.line(words.portable_text(portable), label=HELP if portable.setting else NOTE)


def draw_notices(page: Page, runs: Sequence[Run]) -> None:
    notices = words.notices(runs)
    shown = notices if page.view.verbose else notices[:_MOST_NOTICES]
    for kind, notice, where in shown:
        some = f" (on {words.listed(run.device.name for run in where)})" if len(where) < len(runs) else ""
        page.blank()
        page.line((notice.message, "bold"), some, label=(f"{kind}[{notice.code}]: ", "bold yellow"))
        if notice.site:
            page.line(words.short_site(notice.site), indent=2, label=ARROW)
        if notice.tests:
            page.line(words.tests_text(notice.tests), indent=2, label="in ")
        if notice.advice:
            page.line(notice.advice, indent=2, label=HELP)
    if len(shown) < len(notices):
        page.blank()
        page.line((f"and {len(notices) - len(shown)} more gaps and warnings; --verbose lists them", "dim"))


def _draw_excused(page: Page, excused: Sequence[Finding]) -> None:
    if excused:
        page.blank()
    for group in words.grouped(
        excused, lambda one: (one.launch.kernel, one.launch.ruling and one.launch.ruling.outcome)
    ):
        launch, devices = group[0].launch, [run.device for one in group for run in one.runs]
        several = f"{launch.kernel} on {words.listed(one.name for one in devices)}"
        text = words.headline(launch, devices) if len(group) == 1 else several
        page.line(text, label=(f"{launch.ruling and launch.ruling.outcome}: ", STYLES["incomplete"]))


def _draw_expectations(page: Page, expectations: Sequence[Expectation]) -> None:
    if not expectations:
        return
    page.blank()
    for found in expectations:
        if found.outcome != "holds":
            style = "bold red" if found.outcome == "violated" else "yellow"
            page.line(words.expectation_text(found), label=(f"{found.outcome}: ", style))
    holding = sum(found.outcome == "holds" for found in expectations)
    style = "bold green" if holding == len(expectations) else "bold red"
    page.line((f"smoke: {holding} of {words.count(len(expectations), 'expectation')} hold", style))
