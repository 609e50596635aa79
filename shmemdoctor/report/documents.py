"""Renders the report as a document that people share: Markdown or HTML."""

import functools
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from shmemdoctor._version import __version__
from shmemdoctor.model import Buffer, Device, Excerpt, Launch, Report
from shmemdoctor.report import View, advice, answers, matrix, summaries, terminal, words
from shmemdoctor.report.findings import Finding
from shmemdoctor.report.matrix import Matrix
from shmemdoctor.report.page import Page, quoted
from shmemdoctor.report.summaries import Section, overviews_of, sections_of

_MOST_FINDINGS = 30  # GitHub takes 1 MiB as a job summary
_MARKUP = re.compile(r"[\\`*_\[\]<>|&#~$!@]|^[-+]|:(?=\S)|(?<=www)\.")
_COLORS, _MOST_CARDS, _MOST_VARIANTS = 6, 200, 8
_HEAT = (0.25, 0.5, 0.75, 0.9)


def render_markdown(report: Report, view: View) -> str:
    """Returns a bug report or a job summary. All that comes from the user is inside code spans and fences."""
    view = replace(view, width=100, color=False)
    blocks = [f"## shmemdoctor: {summaries.outcome(report)[1]}"]
    blocks += _fenced(view, lambda page: answers.draw(page, report))
    for title, overview in overviews_of(report):
        blocks += [f"### {_plain(title)}", *_table(overview)]
    for section in sections_of(report, verbose=view.verbose):
        blocks += _section(section, report, view)
    blocks += _fenced(view, lambda page: terminal.draw_closing(page, report))
    blocks += [_plain(caveat) for caveat in (*summaries.caveats(report), f"shmemdoctor {__version__}.")]
    return "\n\n".join(blocks) + "\n"


def _section(section: Section, report: Report, view: View) -> Iterator[str]:
    yield f"### {_code(section.subject)}{_plain(section.compiler)}"
    yield "\n".join(f"- **{verdict.replace('_', ' ')}**: {_plain(tally)}" for verdict, tally in section.verdicts)
    yield from _fenced(view, lambda page: terminal.draw_overview(page, section, with_command=not report.cases))
    shown = section.findings if view.verbose else section.findings[:_MOST_FINDINGS]
    for finding in shown:
        yield from _finding(finding, view, with_command=not (section.overview or report.cases))
    if len(shown) < len(section.findings):
        yield f"And {len(section.findings) - len(shown)} more; `--verbose` lists them."
    yield from _fenced(view, lambda page: terminal.draw_after_findings(page, section, report))
    if report.command != "scan":
        yield from _table(section.matrix)


def _finding(finding: Finding, view: View, *, with_command: bool) -> Iterator[str]:
    if table := finding.table:
        rule = ["--:" if index in table.figures else "---" for index in range(len(table.header))]
        yield f"**{_plain(finding.headline)}**"
        yield _rows([table.header, rule, *(list(map(_plain, row)) for row in table.rows)])
        if table.omitted:
            yield f"And {table.omitted} more; `--verbose` shows them."
    yield from _fenced(
        view, lambda page: terminal.draw_finding(page, finding, with_command=with_command, with_table=False)
    )


def _table(grid: Matrix) -> Iterator[str]:
    if not grid.rows:
        return
    rows = [
        [matrix.TITLE, *(_plain(device.name) for device in grid.devices)],
        ["---", *("--:" for _ in grid.devices)],
        ["available", *(words.kibibytes(device.shared_memory) for device in grid.devices)],
    ]
    for name, cells in grid.rows.items():
        found = (cells.get(device.label) for device in grid.devices)
        texts = (_cell(cell, grid) if cell else "-" for cell in found)
        rows.append([_code(name).replace("|", "\\|"), *texts])
    yield _rows(rows)
    if legend := [*matrix.legend(grid), *matrix.footnotes(grid)]:
        yield _plain("; ".join(legend))


def _cell(cell: matrix.Cell, grid: Matrix) -> str:
    text = matrix.cell_text(cell, grid)
    return f"**{text}**" if cell.is_failure else text


def _rows(rows: Sequence[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def _fenced(view: View, draw: Callable[[Page], None]) -> Iterator[str]:
    if text := quoted(view, draw):
        fence = "`" * max(3, _longest_ticks(text) + 1)
        yield f"{fence}text\n{text}\n{fence}"


def _code(text: str) -> str:
    ticks, text = "`" * (_longest_ticks(text) + 1), " ".join(words.printable(text).split())
    return f"{ticks} {text} {ticks}" if "`" in text or not text else f"`{text}`"


def _plain(text: str) -> str:
    return _MARKUP.sub(r"\\\g<0>", words.printable(text).replace("\n", " "))


def _longest_ticks(text: str) -> int:
    return max(map(len, re.findall("`+", text)), default=0)


def render_html(report: Report, view: View) -> str:
    """Returns one self-contained page with no script: fixes, memory maps beside their source, and a heat map."""
    import jinja2

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("shmemdoctor.report", "templates"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: words.printable(value) if type(value) is str else value,
    )
    sections = sections_of(report, verbose=view.verbose)
    limit = None if view.verbose else _MOST_CARDS
    anchors = _anchors(sections, limit)
    wide = View(width=120, verbose=view.verbose)
    environment.globals |= {
        "words": words,
        "summaries": summaries,
        "matrix": matrix,
        "anchor": lambda shown: anchors.get(id(shown)),
        "heat": _heat,
        "shown_buffers": functools.partial(terminal.largest_buffers, verbose=view.verbose, most=2 * _COLORS),
        "listing": _listing,
        "after": lambda section: quoted(wide, lambda page: terminal.draw_after_findings(page, section, report)),
        "answer": quoted(wide, lambda page: answers.draw(page, report)),
        "advice": advice,
        "most_variants": None if view.verbose else _MOST_VARIANTS,
        "colors": _COLORS,
    }
    closing = quoted(wide, lambda page: terminal.draw_closing(page, report))
    template = environment.get_template("report.html")
    page = template.render(report=report, sections=sections, limit=limit, closing=closing, version=__version__)
    # As ASCII it is right in whatever encoding it is printed.
    return page.encode("ascii", "xmlcharrefreplace").decode() + "\n"


def _anchors(sections: list[Section], limit: int | None) -> dict[int, str]:
    """Names the card of each finding that is shown, by the `id` of the finding and of each of its launches."""
    anchors: dict[int, str] = {}
    for number, section in enumerate(sections):
        named = [(finding, f"f{number}-{index}") for index, finding in enumerate(section.findings[:limit])]
        by_launch = {words.as_shown(one.launch): name for finding, name in named for one in finding.variants}
        sites = {finding.launch.site for finding, _ in named}
        launches = (one for run in section.runs for one in run.launches if one.site in sites)
        anchors |= {id(finding): name for finding, name in named}
        anchors |= {id(one): by_launch.get(words.as_shown(one), "") for one in launches}
    return anchors


def _heat(cell: matrix.Cell, device: Device) -> str:
    if cell.is_failure:
        return "fails"
    if cell.verdict != "fits":
        return "excused" if cell.verdict in ("fails", "broken") else cell.verdict
    share = (cell.launch.required or 0) / max(device.shared_memory, 1) if cell.launch else 0
    return f"heat{sum(share > step for step in _HEAT)}"


def _listing(launch: Launch, buffers: list[Buffer]) -> Iterator[tuple[str, list[tuple[int, str, list[int], bool]]]]:
    """Yields each stretch of source that holds the launch or causes one of the buffers, with those facts by line."""
    for excerpt in launch.excerpts or _own_lines(buffers):
        lines = []
        for number, text in enumerate(excerpt.text.split("\n"), excerpt.line):
            site = f"{excerpt.file}:{number}"
            caused = [index for index, buffer in enumerate(buffers) if buffer.source == site]
            lines.append((number, text, caused, site == launch.site))
        if any(caused or is_site for *_, caused, is_site in lines):
            yield excerpt.file, lines


def _own_lines(buffers: list[Buffer]) -> Iterator[Excerpt]:
    """A launch that fits has no excerpts, but each of its buffers has its own line."""
    for buffer in {one.source: one for one in buffers}.values():
        file, _, line = (buffer.source or "").rpartition(":")
        if buffer.code and line.isdecimal():
            yield Excerpt(file, int(line), buffer.code)
