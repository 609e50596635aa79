"""Draws the parts of the text report that the Markdown and the HTML quote.

Draws several Tritons side by side, and a measurement beside its report.
"""

import shlex
from collections.abc import Sequence

from shmemdoctor.analysis.merging import needs_change, numbered, torch_pinning
from shmemdoctor.model import CaseNote, Comparison, Expectation, Launch, Patch, Report, Run, VersionChange
from shmemdoctor.model.identity import grouped
from shmemdoctor.report import diagnosis, words
from shmemdoctor.report.findings import Finding
from shmemdoctor.report.page import ARROW, HELP, NOTE, STYLES, Page, Part
from shmemdoctor.report.prescriptions import how_to_apply
from shmemdoctor.report.summaries import Section

_COLUMN, _NAMES = 17, 26


def draw(page: Page, report: Report) -> None:
    versioned = [run for run in report.runs if run.triton]
    if len({run.triton for run in versioned}) < 2:
        return
    per_table = max(2, (page.view.width - _NAMES) // _COLUMN)
    for runs in grouped(versioned, lambda run: (run.subject, run.device.label)):
        subject, device = runs[0].subject, runs[0].device
        page.blank()
        page.line((f"{subject} on {device.label}, which has {device.shared_memory} B: need by Triton version", "bold"))
        for start in range(0, len(runs), per_table):
            shown = runs[start : start + per_table]
            launches = [numbered(run) for run in shown]
            names = dict.fromkeys(name for own in launches for name in own)
            rows: list[list[Part]] = [[name, *(_cell(own.get(name)) for own in launches)] for name in names]
            rows.append([("the run", "bold"), *((run.verdict, STYLES[run.verdict]) for run in shown)])
            titles = [f"{run.triton}\ntorch {torch_pinning(run.triton) or '?'}" for run in shown]
            page.table(["", *titles], rows, right=range(1, len(shown) + 1))
        _changes(page, [one for one in report.versions if (one.subject, one.device) == (subject, device.name)])


def _cell(launch: Launch | None) -> Part:
    if launch is None:
        return "-", "dim"
    texts = {"fits": str(launch.required), "fails": f"✗ {launch.required}", "broken": "crash", "incomplete": "?"}
    return texts[launch.verdict], STYLES[launch.verdict]


def _changes(page: Page, changes: Sequence[VersionChange]) -> None:
    for group in grouped(changes, lambda one: (one.change, one.before, one.after)):
        first, kernels = group[0], words.listed(one.kernel for one in group)
        verb = first.change.replace("_", " ") if len(group) == 1 else first.change.replace("s_", " ")
        pinned = f", which torch {first.torch} pins" if first.torch else ""
        rest = "" if first.fixes_run else "; the run as a whole does not pass there"
        page.line(
            f"{kernels} {verb} from {first.before} to {first.after}: use Triton {first.fix}{pinned}{rest}", label=HELP
        )


def draw_comparison(page: Page, found: Comparison) -> None:
    reported = found.reported_error or f"{found.reported_required} against {found.reported_available}"
    measured = f"{found.required} against {found.available}" if found.verdict == "fails" else found.verdict
    outcomes = {
        True: ("as reported", "green"),
        False: ("DIFFERS from the report", "bold red"),
        None: ("not measured", "yellow"),
    }
    page.blank()
    page.line(reported, label=("reported: ", "bold"))
    where = f"{measured} on {found.device} with Triton {found.triton}: "
    page.line(where, outcomes[found.matches], label=("measured: ", "bold"))
    if found.way_out:
        page.line(found.way_out, label=("way out:  ", "bold green"))


_MOST_NOTICES, _MOST_LISTED = 30, 20


def draw_overview(page: Page, section: Section, *, with_command: bool = True) -> None:
    """Lists several failures with their fixes, so that no answer stands below another's memory map."""
    if not section.overview:
        return
    page.blank()
    page.line((f"There are {len(section.overview)} failures. Each is explained below.", STYLES["fails"]))
    shown = section.overview if page.view.verbose else section.overview[:_MOST_LISTED]
    for finding in shown:
        page.line((finding.title, "bold"), f": {finding.answer}", indent=2, hang=4)
    if len(shown) < len(section.overview):
        page.line((f"and {len(section.overview) - len(shown)} more", "dim"), indent=2)
    diagnosis.draw_passages(page, how_to_apply(section.overview) if with_command else (), label=("", ""))


def draw_after_findings(page: Page, section: Section, report: Report) -> None:
    _draw_excused(page, section.excused)
    draw_notices(page, section.runs)
    for case in report.cases if report.command != "scan" else ():
        if case.name == section.subject:
            draw_case_note(page, case)


def draw_closing(page: Page, report: Report) -> None:
    _draw_expectations(page, report.expectations)
    draw(page, report)
    for comparison in report.reported:
        draw_comparison(page, comparison)
    if report.patch:
        _draw_patch(page, report.patch, report)


def draw_case_note(page: Page, case: CaseNote) -> None:
    page.blank()
    for label, text in (("cause: ", case.cause), ("fix:   ", case.fix)):
        if text:
            page.line(text, label=(label, "bold"))


def draw_notices(page: Page, runs: Sequence[Run]) -> None:
    notices = words.notices(runs)
    shown = notices if page.view.verbose else notices[:_MOST_NOTICES]
    for kind, notice, where in shown:
        some = f" (on {words.run_names(where)})" if len(where) < len(runs) else ""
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
    for group in grouped(excused, lambda one: (one.launch.kernel, one.launch.ruling and one.launch.ruling.outcome)):
        launch, devices = group[0].launch, [device for one in group for device in one.devices]
        several = f"{launch.kernel} on {words.listed(one.name for one in devices)}"
        text = group[0].headline if len(group) == 1 else several
        page.line(text, label=(f"{launch.ruling and launch.ruling.outcome}: ", STYLES["incomplete"]))


def _draw_patch(page: Page, patch: Patch, report: Report) -> None:
    page.blank()
    if patch.kernels:
        fixed = f"{patch.file} fixes {words.listed(patch.kernels)}, and was checked on every device. Apply it with:"
        page.line(fixed, label=("patch: ", HELP[1]))
        git = ["git", "-C", patch.root] if patch.root else ["git"]
        # Without -p1 git guesses, and in repo/lib it takes a/lib/x.py for repo/lib/x.py.
        page.verbatim(" " * 7, shlex.join([*git, "apply", "-p1", patch.file]))
    else:
        why = "nothing needs a change" if report.is_complete else "no failure was seen, but not everything was checked"
        page.line(f"{patch.file} was not written", "" if patch.left else f", because {why}", label=("patch: ", NOTE[1]))
    for kernel in patch.kernels:
        stuck = [
            run.device.name
            for run in report.runs
            if any(one.kernel == kernel and needs_change(one) and not one.fix for one in run.launches)
        ]
        if stuck:
            text = f"{kernel} on {words.listed(stuck)}, where a launch has no fix"
            page.line(text, label=("still fails: ", STYLES["fails"]))
    for left in patch.left:
        page.line(f"{left.kernel}, because {left.reason}", label=("not patched: ", "bold yellow"))
        for edit in left.edits:
            page.line(words.short_site(edit.site), indent=2, label=ARROW)
            page.verbatim(" " * 6, edit.text)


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
