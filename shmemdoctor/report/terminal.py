"""Renders the report as text, in the form that suits its command."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

from shmemdoctor.model import CaseNote, Launch, Report, Run
from shmemdoctor.model.identity import grouped
from shmemdoctor.report import View, drawing, matrix, summaries, words
from shmemdoctor.report.advice import answer_of
from shmemdoctor.report.findings import findings_of
from shmemdoctor.report.page import STYLES, Page
from shmemdoctor.report.summaries import Section, by_triton, overviews_of, sections_of

_SHOWN = 10
_NAMESPACE = re.compile(r"(\w+|\(anonymous namespace\))::")
_LEGEND = (
    "Sizes are bytes. block: the most threads that can launch. room: what the static arrays leave for dynamic shared "
    "memory, with opt-in. -: not measured. (+N): other instances of that kernel, which need no more. "
    "A file does not say how its kernels are launched: unless --threads and "
    "--dynamic-shared do, only static shared memory is judged."
)


def render(report: Report, view: View) -> str:
    page = Page(view)
    draw = {"scan": _scan, "reproduce": _reproduce, "inspect": _inspect}.get(report.command, _check)
    draw(page, report)
    drawing.draw_closing(page, report)
    page.blank()
    if any(launch.ruling for run in report.runs for launch in run.launches):
        outcome, text = summaries.outcome(report)
        label = "check is incomplete: " if outcome == "incomplete" else f"check {outcome}: "
        page.line(text, label=(label, STYLES.get(outcome, "bold green")))
        page.blank()
    for caveat in summaries.caveats(report):
        page.line((caveat, "dim"))
    return page.finish()


def _check(page: Page, report: Report) -> None:
    for section in sections_of(report, verbose=page.view.verbose):
        page.paragraph((section.subject, "bold"), section.compiler)
        drawing.draw_overview(page, section)
        for finding in section.findings:
            drawing.draw_finding(page, finding, with_command=not section.overview)
        drawing.draw_after_findings(page, section, report)
        matrix.draw(page, section.matrix)
        _verdicts(page, section)
    for title, overview in overviews_of(report):
        page.paragraph((title, "bold"))
        matrix.draw(page, overview)


def _inspect(page: Page, report: Report) -> None:
    for section in sections_of(report):
        page.paragraph((section.subject, "bold"))
        for run in section.runs:
            if run.launches:
                _kernels(page, run)
        drawing.draw_notices(page, section.runs)
        _verdicts(page, section)
    page.paragraph((_LEGEND, "dim"))


def _reproduce(page: Page, report: Report) -> None:
    for case in report.cases:
        _title(page, case)
        page.line((case.source, "dim"))
        own = replace(report, runs=tuple(run for run in report.runs if run.subject == case.name), cases=())
        for runs in _by_triton(page, own):
            for section in sections_of(replace(own, runs=tuple(runs)), verbose=page.view.verbose, all_launches=True):
                for finding in section.findings:
                    drawing.draw_finding(page, finding, with_command=False, is_case=True)
                drawing.draw_after_findings(page, section, own)
                _verdicts(page, section)
        drawing.draw_case_note(page, case)


def _by_triton(page: Page, report: Report) -> Iterator[list[Run]]:
    for title, runs in by_triton(report.runs):
        if title:
            page.paragraph((title, "bold underline"))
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
    if not page.view.verbose and any(_is_unsearched(one.launch) for one in findings):
        findings = [one for one in findings if not _is_unsearched(one.launch)]
        page.line(case.fix or "The case does not describe one.", indent=2, label=("usual fix: ", "bold green"))
    for finding in findings:
        if finding.launch.verdict != "fails" or page.view.verbose:
            drawing.draw_finding(page, finding, with_command=False)
            continue
        for alike in grouped(finding.deciding, lambda one: answer_of(one.launch)):
            names = words.run_names(run for one in alike for run in one.runs)
            page.line((f"{names}: ", STYLES["fails"]), answer_of(alike[0].launch), indent=2, hang=4)
        for variant in finding.variants:
            drawing.draw_observation(page, *variant, indent=4)
    drawing.draw_notices(page, runs if page.view.verbose else [replace(run, warnings=()) for run in runs])


def _title(page: Page, case: CaseNote) -> None:
    page.paragraph(case.title, label=(f"{case.name}: ", "bold"))


def _verdicts(page: Page, section: Section) -> None:
    page.blank()
    for verdict, tally in section.verdicts:
        page.line(tally, label=(f"{verdict.replace('_', ' ')}: ", STYLES[verdict]))


def _kernels(page: Page, run: Run) -> None:
    """Sums up what `inspect` found for one device, even in a library with thousands of kernels."""
    title = f"{run.device.label}: {words.count(len(run.launches), 'kernel')}"
    page.paragraph((title, "bold"), f", limit {run.device.shared_memory} B")
    ranked = sorted(run.launches, key=lambda launch: (launch.verdict == "fits", -(launch.configs[0].shared or 0)))
    # A library has hundreds of instances of one template: the neediest stands for them.
    groups = grouped(ranked, lambda one: id(one) if page.view.verbose else (_template(one.kernel), one.verdict))
    shown = groups if page.view.verbose else groups[:_SHOWN]
    page.verbatim((f"  {'shared':>7} {'regs':>4} {'stack':>5} {'spills':>6} {'block':>5} {'room':>7}  kernel", "bold"))
    for launch, *others in shown:
        name, more = (_template(launch.kernel), f" (+{len(others)})") if others else (launch.kernel, "")
        name = name if page.view.verbose else shortened(name, page.view.width - 43 - len(more))
        style = "" if launch.verdict == "fits" else STYLES[launch.verdict]
        page.verbatim(f"  {_figures(launch)}  ", (name, style), (more, "dim"))
        if launch.verdict == "fails":
            needs = f"needs {words.amount(launch.required, launch.resource)}, and {launch.available} are available"
            page.line(needs, indent=4, label=(f"error[{words.code_of(launch)}]: ", STYLES["fails"]))
        elif launch.problem:
            page.line(f"{launch.site}: {launch.problem.message}", indent=4)
    if left := sum(map(len, groups[len(shown) :])):
        page.line((f"and {left} more; --verbose lists them", "dim"), indent=2)


def _template(name: str) -> str:
    return name.partition("<")[0]


def shortened(name: str, room: int) -> str:
    """A library's kernels share their namespaces, so those go first, then the parameters, then the middle."""
    if len(name) > room:
        name = _NAMESPACE.sub("", name.removeprefix("void "))
    if len(name) > room:
        name = name.partition("(")[0] if name.endswith(")") and "<" not in name else re.sub(r">\(.*\)$", ">", name)
    head = (room - 3) // 2
    return name if len(name) <= room else f"{name[:head]}...{name[head + 3 - room :]}"


def _figures(launch: Launch) -> str:
    usage = launch.usage
    figures: Sequence[int | None] = [None] * 5
    if usage:
        figures = usage.registers, usage.stack, usage.spills, usage.max_threads, usage.dynamic_room
    pairs = zip((launch.configs[0].shared, *figures), (7, 4, 5, 6, 5, 7), strict=True)
    return " ".join(f"{'-' if value is None else value:>{width}}" for value, width in pairs)
