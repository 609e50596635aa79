"""Draws one finding in the terminal, as a compiler would put it: what fails, what to do, and then why.

Draws the buffers of a launch against the limit.
"""

from collections.abc import Sequence

from shmemdoctor.model import Buffer, Launch, Run
from shmemdoctor.report import advice, prescriptions, words
from shmemdoctor.report.findings import Finding, Table, Variant
from shmemdoctor.report.page import ARROW, NOTE, Page, Part, style_of
from shmemdoctor.report.prescriptions import Passage

_MAX_BUFFERS = 6
_BAR = 20


def largest(launch: Launch, *, verbose: bool, most: int = _MAX_BUFFERS) -> list[Buffer]:
    """Returns the buffers that are worth showing, in their own order. The one that ends last is always among them."""
    total = max((buffer.offset + buffer.size for buffer in launch.buffers), default=0)
    ranked = sorted(launch.buffers, key=lambda buffer: (buffer.offset + buffer.size < total, -buffer.size))
    ranked = ranked[:1] + [buffer for buffer in ranked[1:] if buffer.size * 50 >= total]
    return [buffer for buffer in launch.buffers if verbose or any(buffer is one for one in ranked[:most])]


def draw_memory_map(page: Page, launch: Launch, limit: int) -> None:
    if not launch.buffers:
        return
    total = max(buffer.offset + buffer.size for buffer in launch.buffers)
    shown = largest(launch, verbose=page.view.verbose)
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
    cells: list[Part] = [
        ("·", "dim") if not start <= cell < end else ("█", "cyan") if cell < edge else ("▓", "red")
        for cell in range(_BAR)
    ]
    return [*cells[:edge], ("│", "bold"), *cells[edge:]]


_FIX, _OR = ("fix: ", "bold green"), (" or: ", "bold green")
_STYLES = {"answer": "bold", "warning": "yellow"}
_MOST_CONFIGS = 3


def draw(
    page: Page, finding: Finding, *, with_command: bool = True, with_table: bool = True, is_case: bool = False
) -> None:
    """A case is there to be studied, so it has its exact error, all its configs and every working setting."""
    launch, verbose = finding.launch, page.view.verbose
    page.blank()
    style = style_of(launch.verdict, is_failure=launch.is_failure)
    page.line((finding.headline, "bold"), label=(f"{words.label_of(launch)}: ", style))
    page.line(words.short_site(launch.site), indent=2, label=ARROW)
    for origin in filter(None, (words.origin_text(launch), words.generated_text(launch))):
        page.line(origin, indent=6)
    for ruling in finding.rulings:
        page.line(ruling.message, indent=2, label=(f"{ruling.outcome}: ", "bold"))
    passages = prescriptions.prescription_of(finding, with_command=with_command)
    draw_passages(page, passages, finding.table if with_table else None)
    if not (verbose and len(finding.variants) > 1):
        _draw_variant(page, finding, finding.deciding[0], in_full=is_case or verbose)
        for variant in finding.variants:
            if variant.launch is not finding.deciding[0].launch and _was_mispredicted(variant.launch):
                draw_observation(page, *variant)
    else:
        for variant in finding.variants:
            _draw_variant(page, finding, variant, in_full=True)
    for portable in finding.portable if verbose else ():
        page.line(words.portable_text(portable), indent=2, label=NOTE)
    if not verbose and (others := prescriptions.others_text(finding, with_alternatives=not is_case)):
        page.line((others, "dim"), indent=2)


def draw_passages(
    page: Page, passages: Sequence[Passage], table: Table | None = None, label: tuple[str, str] = _FIX
) -> None:
    margin = 2 + len(label[0])
    for number, (kind, text, own_label) in enumerate(passages):
        if kind == "code" and not number:
            page.verbatim("  ", label, (text, "bold cyan"))
        elif kind == "code":
            page.verbatim(" " * (margin + 2), (text, "cyan"))
        elif kind == "table" and table and not text:
            rows = [[_stacked(cell) for cell in row] for row in table.rows]
            page.table(table.header, rows, right=table.figures, indent=margin)
            if table.omitted:
                page.line((f"and {table.omitted} more, which --verbose shows below", "dim"), indent=margin)
        elif own_label:
            page.line((text, _STYLES.get(kind, "")), indent=2, label=(f"{own_label}: ", label[1]), hang=margin)
        elif text:
            page.line((text, _STYLES.get(kind, "")), indent=2, label=" " * len(label[0]) if number else label)


def draw_observation(page: Page, launch: Launch, runs: Sequence[Run], indent: int = 2) -> None:
    if launch.observed:
        label = ("observed: ", "bold red" if _was_mispredicted(launch) else "bold")
        page.line(words.observation_text(launch.observed, runs[0].executed_on), indent=indent, label=label)


def _stacked(cell: str) -> str:
    """Several changes read best one below the other."""
    return cell.replace(", ", ",\n") if cell.count("→") > 1 else cell


def _was_mispredicted(launch: Launch) -> bool:
    return launch.observed is not None and launch.observed.agrees is False


def _draw_variant(page: Page, finding: Finding, variant: Variant, *, in_full: bool) -> None:
    launch, verbose, is_one_of_several = variant.launch, page.view.verbose, len(finding.variants) > 1
    if in_full and not is_one_of_several:
        _draw_alternatives(page, launch)
    if launch.verdict == "fails" or launch.fix:
        page.blank()
    if len(finding.deciding) > 1 or (verbose and is_one_of_several):
        page.blank()
        page.line((f"{finding.caption(variant)}:", "bold"), indent=2)
    if verbose and is_one_of_several:
        draw_passages(page, prescriptions.prescription_of(variant.alone, with_command=False))
    if in_full and is_one_of_several:
        _draw_alternatives(page, launch)
    _draw_evidence(page, launch, variant.runs, in_full=in_full)
    said = () if launch.fix or launch.remedy or launch.verdict != "fails" else prescriptions.WAYS_OUT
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
    if verbose:
        _draw_search(page, launch)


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
    draw_observation(page, launch, runs)
    _draw_configs(page, launch, in_full=in_full)
    own_limit = launch.available if launch.resource == "shared_memory" else None
    draw_memory_map(page, launch, own_limit or runs[0].device.shared_memory)


def _draw_alternatives(page: Page, launch: Launch) -> None:
    for purpose, fix in advice.alternatives_of(launch):
        draw_passages(page, prescriptions.fix_of(fix, launch, f"for {purpose}, "), label=_OR)


def _draw_search(page: Page, launch: Launch) -> None:
    if launch.unmodelled and launch.closest:
        page.line(f"no faster setting was looked for, because {launch.unmodelled}", indent=2, label=NOTE)
    for kind, refusals in (("rejected", launch.rejected), ("unproven", launch.unproven)):
        for refusal in refusals:
            page.line(words.refusal_text(refusal, launch), indent=2, label=(f"{kind}: ", "yellow"))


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
    summary = [f"{len(configs)} to autotune", *([f"all with {words.setting_text(fixed)}"] if fixed else [])]
    page.line(", ".join(summary), indent=2, label=("configs: ", "bold"))
    odd = [one for one in configs if one.problem or one.resource not in (None, "shared_memory")][:_MOST_CONFIGS]
    for config in configs if in_full else [configs[0], *(one for one in odd if one is not configs[0])]:
        figure = "-" if config.shared is None else f"{config.shared} B"
        state = (f"{figure:>10} {words.config_state(config):10} ", "green" if config.fits else "red")
        page.line(
            words.setting_text({name: config.setting.get(name) for name in varying}), indent=2, label=state, hang=24
        )
