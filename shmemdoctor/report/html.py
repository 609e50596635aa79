"""Renders one self-contained page with no script: the fixes, the memory maps beside their source, and a heat map."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import jinja2

from shmemdoctor._version import __version__
from shmemdoctor.model import Buffer, Device, Excerpt, Launch, Report
from shmemdoctor.report import View, advice, drawing, matrix, prescriptions, summaries, words
from shmemdoctor.report.page import quoted
from shmemdoctor.report.summaries import Section, overviews_of, sections_of

_COLORS, _MOST_FINDINGS, _MOST_VARIANTS = 6, 200, 8
_HEAT = (0.25, 0.5, 0.75, 0.9)


@dataclass(frozen=True)
class _Line:
    number: int
    text: str
    buffers: list[int]
    """These are the numbers of those that it causes."""
    is_site: bool


def render(report: Report, view: View) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("shmemdoctor.report", "templates"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: words.printable(value) if type(value) is str else value,
    )
    sections = sections_of(report, verbose=view.verbose)
    limit = None if view.verbose else _MOST_FINDINGS
    anchors = _anchors(sections, limit)
    wide = View(width=120, verbose=view.verbose)
    helpers: dict[str, Any] = {
        "words": words,
        "summaries": summaries,
        "matrix": matrix,
        "anchor": lambda shown: anchors.get(id(shown)),
        "heat": _heat,
        "shown_buffers": functools.partial(drawing.largest_buffers, verbose=view.verbose, most=2 * _COLORS),
        "listing": _listing,
        "after": lambda section: quoted(wide, lambda page: drawing.draw_after_findings(page, section, report)),
        "advice": advice,
        "prescriptions": prescriptions,
        "most_variants": None if view.verbose else _MOST_VARIANTS,
        "colors": _COLORS,
    }
    environment.globals.update(helpers)
    page = environment.get_template("report.html").render(
        report=report,
        overviews=overviews_of(report),
        sections=sections,
        limit=limit,
        closing=quoted(wide, lambda page: drawing.draw_closing(page, report)),
        version=__version__,
    )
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


def _listing(launch: Launch, buffers: list[Buffer]) -> Iterator[tuple[str, list[_Line]]]:
    """Yields each stretch of source that holds the launch or causes one of the buffers."""
    for excerpt in launch.excerpts or _own_lines(buffers):
        lines = []
        for number, text in enumerate(excerpt.text.split("\n"), excerpt.line):
            site = f"{excerpt.file}:{number}"
            caused = [index for index, buffer in enumerate(buffers) if buffer.source == site]
            lines.append(_Line(number, text, caused, site == launch.site))
        if any(line.buffers or line.is_site for line in lines):
            yield excerpt.file, lines


def _own_lines(buffers: list[Buffer]) -> Iterator[Excerpt]:
    """A launch that fits has no excerpts, but each of its buffers has its own line."""
    for buffer in {one.source: one for one in buffers}.values():
        file, _, line = (buffer.source or "").rpartition(":")
        if buffer.code and line.isdecimal():
            yield Excerpt(file, int(line), buffer.code)
