"""Renders Markdown, for a bug report or a job summary. All that comes from the user is inside code spans and fences."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from shmemdoctor._version import __version__
from shmemdoctor.model import Report
from shmemdoctor.report import View, drawing, matrix, summaries, words
from shmemdoctor.report.findings import Finding
from shmemdoctor.report.matrix import Matrix
from shmemdoctor.report.page import Page, quoted
from shmemdoctor.report.summaries import Section, overviews_of, sections_of

_MOST_FINDINGS = 30  # GitHub takes 1 MiB as a job summary
_MARKUP = re.compile(r"[\\`*_\[\]<>|&#~$!@]|^[-+]|:(?=\S)|(?<=www)\.")


def render(report: Report, view: View) -> str:
    view = replace(view, width=100, color=False)
    blocks = [f"## shmemdoctor: {summaries.outcome(report)[1]}"]
    for title, overview in overviews_of(report):
        blocks += [f"### {_plain(title)}", *_table(overview)]
    for section in sections_of(report, verbose=view.verbose):
        blocks += _section(section, report, view)
    blocks += _fenced(view, lambda page: drawing.draw_closing(page, report))
    blocks += [_plain(caveat) for caveat in (*summaries.caveats(report), f"shmemdoctor {__version__}.")]
    return "\n\n".join(blocks) + "\n"


def _section(section: Section, report: Report, view: View) -> Iterator[str]:
    yield f"### {_code(section.subject)}{_plain(section.compiler)}"
    yield "\n".join(f"- **{verdict.replace('_', ' ')}**: {_plain(tally)}" for verdict, tally in section.verdicts)
    yield from _fenced(view, lambda page: drawing.draw_overview(page, section, with_command=not report.cases))
    shown = section.findings if view.verbose else section.findings[:_MOST_FINDINGS]
    for finding in shown:
        yield from _finding(finding, view, with_command=not (section.overview or report.cases))
    if len(shown) < len(section.findings):
        yield f"And {len(section.findings) - len(shown)} more; `--verbose` lists them."
    yield from _fenced(view, lambda page: drawing.draw_after_findings(page, section, report))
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
        view, lambda page: drawing.draw_finding(page, finding, with_command=with_command, with_table=False)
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
