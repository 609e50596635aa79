"""Renders the report as text, in the form that suits its command. The Markdown and the HTML quote its parts.

A finding reads as a compiler would put it: what fails, what to do, and then why.
"""

import re
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import replace

from shmemdoctor.analysis.merging import needs_change, numbered, torch_pinning
from shmemdoctor.model import Buffer, CaseNote, Comparison, Expectation, Launch, Patch, Report, Run, VersionChange
from shmemdoctor.model.launch import grouped
from shmemdoctor.report import View, advice, answers, matrix, summaries, words
from shmemdoctor.report.advice import Passage
from shmemdoctor.report.findings import Finding, Table, Variant, findings_of, notices_of
from shmemdoctor.report.page import ARROW, HELP, NOTE, STYLES, Page, Part, style_of
from shmemdoctor.report.patches import headline_of, outcomes_in_words
from shmemdoctor.report.summaries import Section, by_triton, overviews_of, sections_of

_MOST_KERNELS = 10
_NAMESPACE = re.compile(r"(\w+|\(anonymous namespace\))::")
_LEGEND = (
    "Sizes are bytes. block: the most threads that can launch. room: what the static arrays leave for dynamic shared "
    "memory, with opt-in. -: not measured. (+N): other instances of that kernel, which need no more. "
    "A file does not say how its kernels are launched: unless --threads and "
    "--dynamic-shared do, only static shared memory is judged."
)
_MAX_BUFFERS = 6
_BAR = 20
_FIX, _OR = ("fix: ", "bold green"), (" or: ", "bold green")
_STYLES = {"answer": "bold", "warning": "yellow"}
_MOST_CONFIGS = 3
_COLUMN, _NAMES = 17, 26
_MOST_NOTICES, _MOST_LISTED = 30, 20


def render(report: Report, view: View) -> str:
    page = Page(view)
    draw = {"scan": _scan, "reproduce": _reproduce, "inspect": _inspect}.get(report.command, _check)
    draw(page, report)
    draw_closing(page, report)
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
        draw_overview(page, section)
        for finding in section.findings:
            draw_finding(page, finding, with_command=not section.overview)
        draw_after_findings(page, section, report)
        if page.view.verbose or not section.is_of_model:
            matrix.draw(page, section.matrix)
        _verdicts(page, section)
    answers.draw(page, report)
    for title, overview in overviews_of(report):
        page.paragraph((title, "bold"))
        matrix.draw(page, overview)


def _inspect(page: Page, report: Report) -> None:
    for section in sections_of(report):
        page.paragraph((section.subject, "bold"))
        for run in section.runs:
            if run.launches:
                _kernels(page, run)
        _draw_notices(page, section.runs)
        _verdicts(page, section)
    page.paragraph((_LEGEND, "dim"))


def _reproduce(page: Page, report: Report) -> None:
    for case in report.cases:
        page.paragraph(case.title, label=(f"{case.name}: ", "bold"))
        page.line((case.source, "dim"))
        own = replace(report, runs=tuple(run for run in report.runs if run.subject == case.name), cases=())
        for runs in _by_triton(page, own):
            for section in sections_of(replace(own, runs=tuple(runs)), verbose=page.view.verbose, all_launches=True):
                for finding in section.findings:
                    draw_finding(page, finding, with_command=False, is_case=True)
                draw_after_findings(page, section, own)
                _verdicts(page, section)
        _draw_case_note(page, case)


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
    page.paragraph(case.title, label=(f"{case.name}: ", "bold"))
    findings = findings_of(runs)
    if not page.view.verbose and any(_is_unsearched(one.launch) for one in findings):
        findings = [one for one in findings if not _is_unsearched(one.launch)]
        page.line(case.fix or "The case does not describe one.", indent=2, label=("usual fix: ", "bold green"))
    for finding in findings:
        if finding.launch.verdict != "fails" or page.view.verbose:
            draw_finding(page, finding, with_command=False)
            continue
        for alike in grouped(finding.deciding, lambda one: advice.answer_of(one.launch)):
            names = words.run_names(run for one in alike for run in one.runs)
            page.line((f"{names}: ", STYLES["fails"]), advice.answer_of(alike[0].launch), indent=2, hang=4)
        for variant in finding.variants:
            _draw_observation(page, *variant, indent=4)
    _draw_notices(page, runs if page.view.verbose else [replace(run, warnings=()) for run in runs])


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
    shown = groups if page.view.verbose else groups[:_MOST_KERNELS]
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


def draw_finding(
    page: Page, finding: Finding, *, with_command: bool = True, with_table: bool = True, is_case: bool = False
) -> None:
    """Draws one finding. A case is there to be studied, so it has its exact error, and every config and setting."""
    launch = finding.launch
    style = style_of(launch.verdict, is_failure=launch.is_failure)
    page.paragraph((finding.headline, "bold"), label=(f"{words.label_of(launch)}: ", style))
    page.line(words.short_site(launch.site), indent=2, label=ARROW)
    for origin in filter(None, (words.origin_text(launch), words.generated_text(launch))):
        page.line(origin, indent=6)
    for ruling in finding.rulings:
        page.line(ruling.message, indent=2, label=(f"{ruling.outcome}: ", "bold"))
    passages = advice.prescription_of(finding, with_command=with_command)
    _draw_passages(page, passages, finding.table if with_table else None)
    if page.view.verbose:
        for variant in finding.variants if len(finding.variants) > 1 else finding.deciding:
            _draw_variant(page, finding, variant, in_full=True)
        for portable in finding.portable:
            text = f"no one setting was found for {portable.kernel} that fits every device"
            if portable.setting is not None:
                needs = ", ".join(f"{name} {shared} B" for name, shared in portable.shared.items())
                text = f"{portable.kernel} fits every device with {words.setting_text(portable.setting)} ({needs})"
            page.line(text, indent=2, label=NOTE)
        return
    _draw_variant(page, finding, finding.deciding[0], in_full=is_case)
    for variant in finding.variants:
        if variant.launch is not finding.deciding[0].launch and _was_mispredicted(variant.launch):
            _draw_observation(page, *variant)
    if others := advice.others_text(finding, with_alternatives=not is_case):
        page.line((others, "dim"), indent=2)


def _draw_passages(
    page: Page, passages: Sequence[Passage], table: Table | None = None, label: tuple[str, str] = _FIX
) -> None:
    margin = 2 + len(label[0])
    for number, (kind, text, own_label) in enumerate(passages):
        if kind == "code" and not number:
            page.verbatim("  ", label, (text, "bold cyan"))
        elif kind == "code":
            page.verbatim(" " * (margin + 2), (text, "cyan"))
        elif kind == "table" and table and not text:
            # Several changes read best one below the other.
            rows = [[cell.replace(", ", ",\n") if cell.count("→") > 1 else cell for cell in row] for row in table.rows]
            page.table(table.header, rows, right=table.figures, indent=margin)
            if table.omitted:
                page.line((f"and {table.omitted} more, which --verbose shows below", "dim"), indent=margin)
        elif own_label:
            page.line((text, _STYLES.get(kind, "")), indent=2, label=(f"{own_label}: ", label[1]), hang=margin)
        elif text:
            page.line((text, _STYLES.get(kind, "")), indent=2, label=" " * len(label[0]) if number else label)


def _draw_observation(page: Page, launch: Launch, runs: Sequence[Run], indent: int = 2) -> None:
    if launch.observed:
        label = ("observed: ", "bold red" if _was_mispredicted(launch) else "bold")
        page.line(words.observation_text(launch.observed, runs[0].executed_on), indent=indent, label=label)


def _was_mispredicted(launch: Launch) -> bool:
    return launch.observed is not None and launch.observed.agrees is False


def _draw_variant(page: Page, finding: Finding, variant: Variant, *, in_full: bool) -> None:
    launch, verbose, is_one_of_several = variant.launch, page.view.verbose, len(finding.variants) > 1
    if in_full and not is_one_of_several:
        _draw_alternatives(page, launch)
    if launch.verdict == "fails" or launch.fix:
        page.blank()
    if len(finding.deciding) > 1 or (verbose and is_one_of_several):
        page.paragraph((f"{finding.caption(variant)}:", "bold"), indent=2)
    if verbose and is_one_of_several:
        _draw_passages(page, advice.prescription_of(variant.alone, with_command=False))
    if in_full and is_one_of_several:
        _draw_alternatives(page, launch)
    _draw_evidence(page, launch, variant.runs, in_full=in_full)
    said = () if launch.fix or launch.remedy or launch.verdict != "fails" else advice.WAYS_OUT
    for cause in launch.causes:
        if cause.code not in said and (verbose or cause.code != "fails-next" or launch.resource != "shared_memory"):
            page.line(cause.message, indent=2, label=(f"note[{cause.code}]: ", NOTE[1]))
    if launch.heal and launch.verdict == "fits":
        page.line(advice.heal_text(launch, with_space=len(variant.runs) == 1), indent=2, label=("healed: ", "bold"))
    if launch.problem:
        stage = f" (in the {launch.problem.stage} stage)" if launch.problem.stage else ""
        first, _, rest = launch.problem.message.partition("\n")
        page.line(f"{first}{stage}\n{rest}".strip(), indent=2, label=NOTE)
    for names, fix in advice.choices_of(launch) if in_full else ():
        page.line(advice.details_of(fix), indent=2, label=(f"{words.listed(names)}: ", "bold"))
    if verbose and launch.unmodelled and launch.closest:
        page.line(f"no faster setting was looked for, because {launch.unmodelled}", indent=2, label=NOTE)
    for kind, refusals in (("rejected", launch.rejected), ("unproven", launch.unproven)) if verbose else ():
        for refusal in refusals:
            page.line(words.refusal_text(refusal, launch), indent=2, label=(f"{kind}: ", "yellow"))


def _draw_evidence(page: Page, launch: Launch, runs: Sequence[Run], *, in_full: bool) -> None:
    # The words of other drivers' refusals are not known.
    is_unknown = launch.is_refused and (runs[0].device.is_amd or launch.resource == "threads")
    if launch.verdict == "fails" and runs[0].triton and not is_unknown:
        if in_full:
            page.verbatim("  ", (words.error_line(launch), "dim"))
        else:
            page.line((words.error_line(launch), "dim"), indent=2)
    if launch.required is not None and launch.available is not None:
        _draw_bars(page, launch, launch.required, launch.available)
    _draw_observation(page, launch, runs)
    _draw_configs(page, launch, in_full=in_full)
    own_limit = launch.available if launch.resource == "shared_memory" else None
    _draw_memory_map(page, launch, own_limit or runs[0].device.shared_memory)


def _draw_alternatives(page: Page, launch: Launch) -> None:
    for purpose, fix in advice.alternatives_of(launch):
        _draw_passages(page, advice.fix_of(fix, launch, f"for {purpose}, "), label=_OR)


def _draw_bars(page: Page, launch: Launch, required: int, available: int) -> None:
    figures = [words.amount(value, launch.resource) for value in (required, available)]
    width = min(48, max(page.view.width - max(32, 21 + max(map(len, figures))), 8))
    scale = width / max(required, available, 1)
    room = max(bool(available), min(round(available * scale), width - (required > available)))
    used = round(required * scale)
    bars = {
        "required": (("█" * min(used, room), "cyan"), ("▓" * (used - room), "red"), " " * (width - used)),
        "available": (("█" * room, "green"), " " * (width - room)),
    }
    for (name, bar), figure in zip(bars.items(), figures, strict=True):
        page.verbatim(f"  {name:11}", *bar, f"  {figure:>{max(map(len, figures))}}")


def _draw_configs(page: Page, launch: Launch, *, in_full: bool) -> None:
    configs = launch.configs
    varying = [name for name in configs[0].setting if words.varies(name, launch)]
    fixed = {name: value for name, value in configs[0].setting.items() if name not in varying}
    if len(configs) == 1:
        if fixed:
            page.line(words.setting_text(fixed), indent=2, label=("setting: ", "bold"))
        return
    alike = f", all with {words.setting_text(fixed)}" if fixed else ""
    page.line(f"{len(configs)} to autotune{alike}", indent=2, label=("configs: ", "bold"))
    odd = [one for one in configs if one.problem or one.resource not in (None, "shared_memory")][:_MOST_CONFIGS]
    for config in configs if in_full else [configs[0], *(one for one in odd if one is not configs[0])]:
        figure = "-" if config.shared is None else f"{config.shared} B"
        state = (f"{figure:>10} {words.config_state(config):10} ", "green" if config.fits else "red")
        own = {name: config.setting.get(name) for name in varying}
        page.line(words.setting_text(own), indent=2, label=state, hang=24)


def largest_buffers(launch: Launch, *, verbose: bool, most: int = _MAX_BUFFERS) -> list[Buffer]:
    """Returns the buffers that are worth showing, in their own order. The one that ends last is always among them."""
    total = max((buffer.offset + buffer.size for buffer in launch.buffers), default=0)
    ranked = sorted(launch.buffers, key=lambda buffer: (buffer.offset + buffer.size < total, -buffer.size))
    ranked = ranked[:1] + [buffer for buffer in ranked[1:] if buffer.size * 50 >= total]
    return [buffer for buffer in launch.buffers if verbose or any(buffer is one for one in ranked[:most])]


def _draw_memory_map(page: Page, launch: Launch, limit: int) -> None:
    if not launch.buffers:
        return
    total = max(buffer.offset + buffer.size for buffer in launch.buffers)
    shown = largest_buffers(launch, verbose=page.view.verbose)
    page.verbatim((f"  {'memory map':{_BAR + 1}} {'offset':>7} {'bytes':>7}", "bold"))
    for buffer in shown:
        figures = f" {buffer.offset:7} {buffer.size:7}{'*' if buffer.shares_space else ' '} "
        page.verbatim("  ", *_bar(buffer, total, limit), figures, words.buffer_text(buffer))
        if buffer.source:
            where = f"{buffer.source.rpartition('/')[2]}  {buffer.code or ''}"
            room = page.view.width - 6
            page.verbatim("    ", (where if len(where) <= room else f"{where[: room - 3]}...", "dim"))
    notes = ["│ the limit"]
    if any(buffer.shares_space for buffer in shown):
        notes.append("* shares its space with a buffer that is used at another time")
    if len(shown) < len(launch.buffers):
        notes.append(f"--verbose lists {len(launch.buffers) - len(shown)} more")
    page.line(("; ".join(notes), "dim"), indent=2)


def _bar(buffer: Buffer, total: int, limit: int) -> list[Part]:
    span = max(total, limit, 1)
    edge = max(1, min(limit * _BAR // span, _BAR - (total > limit)))
    start = min(buffer.offset * _BAR // span, _BAR - 1)
    end = max(start + 1, round((buffer.offset + buffer.size) * _BAR / span))
    cells: list[Part] = [("·", "dim")] * _BAR
    for cell in range(start, min(end, _BAR)):
        cells[cell] = ("█", "cyan") if cell < edge else ("▓", "red")
    return [*cells[:edge], ("│", "bold"), *cells[edge:]]


def draw_overview(page: Page, section: Section, *, with_command: bool = True) -> None:
    """Lists several failures with their fixes, so that no answer stands below another's memory map."""
    if not section.overview:
        return
    page.paragraph((f"There are {len(section.overview)} failures. Each is explained below.", STYLES["fails"]))
    shown = section.overview if page.view.verbose else section.overview[:_MOST_LISTED]
    for finding in shown:
        page.line((finding.title, "bold"), f": {finding.answer}", indent=2, hang=4)
    if len(shown) < len(section.overview):
        page.line((f"and {len(section.overview) - len(shown)} more", "dim"), indent=2)
    _draw_passages(page, advice.how_to_apply(section.overview) if with_command else (), label=("", ""))


def draw_after_findings(page: Page, section: Section, report: Report) -> None:
    if section.excused:
        page.blank()
    ruled = [(one.launch.ruling.outcome, one) for one in section.excused if one.launch.ruling]
    for group in grouped(ruled, lambda pair: (pair[0], pair[1].launch.kernel)):
        outcome, first = group[0]
        names = words.listed(device.name for _, finding in group for device in finding.devices)
        text = first.headline if len(group) == 1 else f"{first.launch.kernel} on {names}"
        page.line(text, label=(f"{outcome}: ", STYLES["incomplete"]))
    _draw_notices(page, section.runs)
    for case in report.cases if report.command != "scan" else ():
        if case.name == section.subject:
            _draw_case_note(page, case)


def draw_closing(page: Page, report: Report) -> None:
    _draw_expectations(page, report.expectations)
    _draw_versions(page, report)
    for comparison in report.reported:
        _draw_comparison(page, comparison)
    if report.patch:
        _draw_patch(page, report.patch, report)


def _draw_case_note(page: Page, case: CaseNote) -> None:
    page.blank()
    for label, text in (("cause: ", case.cause), ("fix:   ", case.fix)):
        if text:
            page.line(text, label=(label, "bold"))


def _draw_notices(page: Page, runs: Sequence[Run]) -> None:
    notices = notices_of(runs)
    shown = notices if page.view.verbose else notices[:_MOST_NOTICES]
    for kind, notice, where in shown:
        some = f" (on {words.run_names(where)})" if len(where) < len(runs) else ""
        page.paragraph((notice.message, "bold"), some, label=(f"{kind}[{notice.code}]: ", "bold yellow"))
        if notice.site:
            page.line(words.short_site(notice.site), indent=2, label=ARROW)
        if notice.tests:
            page.line(words.tests_text(notice.tests), indent=2, label="in ")
        if notice.advice:
            page.line(notice.advice, indent=2, label=HELP)
    if len(shown) < len(notices):
        page.paragraph((f"and {len(notices) - len(shown)} more gaps and warnings; --verbose lists them", "dim"))


def _draw_patch(page: Page, patch: Patch, report: Report) -> None:
    page.blank()
    if patch.kernels:
        fixed = f"{patch.file} changes {words.listed(patch.kernels)}, and was checked on every device. Apply it with:"
        page.line(fixed, label=("patch: ", HELP[1]))
        git = ["git", "-C", patch.root] if patch.root else ["git"]
        # Without -p1 git guesses, and in repo/lib it takes a/lib/x.py for repo/lib/x.py.
        page.verbatim(" " * 7, shlex.join([*git, "apply", "-p1", patch.file]))
    else:
        why = "nothing needs a change" if report.is_complete else "no failure was seen, but not everything was checked"
        page.line(f"{patch.file} was not written", "" if patch.left else f", because {why}", label=("patch: ", NOTE[1]))
    for change in patch.changes:
        page.line(headline_of(change, is_whole=page.view.verbose), indent=2)
        for sentence in outcomes_in_words(change, is_whole=page.view.verbose):
            page.line(sentence, indent=7)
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
            page.line(str(found), label=(f"{found.outcome}: ", style))
    holding = sum(found.outcome == "holds" for found in expectations)
    style = "bold green" if holding == len(expectations) else "bold red"
    page.line((f"smoke: {holding} of {words.count(len(expectations), 'expectation')} hold", style))


def _draw_versions(page: Page, report: Report) -> None:
    versioned = [run for run in report.runs if run.triton]
    if len({run.triton for run in versioned}) < 2:
        return
    per_table = max(2, (page.view.width - _NAMES) // _COLUMN)
    for runs in grouped(versioned, lambda run: (run.subject, run.device.label)):
        subject, device = runs[0].subject, runs[0].device
        page.paragraph(
            (f"{subject} on {device.label}, which has {device.shared_memory} B: need by Triton version", "bold")
        )
        for start in range(0, len(runs), per_table):
            shown = runs[start : start + per_table]
            launches = [numbered(run) for run in shown]
            names = dict.fromkeys(name for own in launches for name in own)
            rows: list[list[Part]] = [[name, *(_version_cell(own.get(name)) for own in launches)] for name in names]
            rows.append([("the run", "bold"), *((run.verdict, STYLES[run.verdict]) for run in shown)])
            titles = [f"{run.triton}\ntorch {torch_pinning(run.triton) or '?'}" for run in shown]
            page.table(["", *titles], rows, right=range(1, len(shown) + 1))
        _draw_changes(page, [one for one in report.versions if (one.subject, one.device) == (subject, device.name)])


def _version_cell(launch: Launch | None) -> Part:
    if launch is None:
        return "-", "dim"
    texts = {"fits": str(launch.required), "fails": f"✗ {launch.required}", "broken": "crash", "incomplete": "?"}
    return texts[launch.verdict], STYLES[launch.verdict]


def _draw_changes(page: Page, changes: Sequence[VersionChange]) -> None:
    for group in grouped(changes, lambda one: (one.change, one.before, one.after)):
        first, kernels = group[0], words.listed(one.kernel for one in group)
        verb = first.change.replace("_", " ") if len(group) == 1 else first.change.replace("s_", " ")
        pinned = f", which torch {first.torch} pins" if first.torch else ""
        rest = "" if first.fixes_run else "; the run as a whole does not pass there"
        text = f"{kernels} {verb} from {first.before} to {first.after}: use Triton {first.fix}{pinned}{rest}"
        page.line(text, label=HELP)


def _draw_comparison(page: Page, found: Comparison) -> None:
    reported = found.reported_error or f"{found.reported_required} against {found.reported_available}"
    measured = f"{found.required} against {found.available}" if found.verdict == "fails" else found.verdict
    outcomes = {
        True: ("as reported", "green"),
        False: ("DIFFERS from the report", "bold red"),
        None: ("not measured", "yellow"),
    }
    page.paragraph(reported, label=("reported: ", "bold"))
    where = f"{measured} on {found.device} with Triton {found.triton}: "
    page.line(where, outcomes[found.matches], label=("measured: ", "bold"))
    if found.way_out:
        page.line(found.way_out, label=("way out:  ", "bold green"))
