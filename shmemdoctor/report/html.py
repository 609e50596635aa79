"""Renders one self-contained page with no script: the fixes, the memory maps beside their source, and a heat map."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jinja2

from shmemdoctor._version import __version__
from shmemdoctor.model import Buffer, Device, Launch, Report
from shmemdoctor.report import View, advice, diagnosis, matrix, passages, prescriptions, summaries, words
from shmemdoctor.report.page import Page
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
    anchors: dict[int, str] = {}
    for number, section in enumerate(sections):
        named = [(finding, f"f{number}-{index}") for index, finding in enumerate(section.findings[:limit])]
        by_launch = {words.as_shown(one.launch): name for finding, name in named for one in finding.variants}
        sites = {finding.launch.site for finding, _ in named}
        launches = (one for run in section.runs for one in run.launches if one.site in sites)
        anchors |= {id(finding): name for finding, name in named}
        anchors |= {id(one): name for one in launches if (name := by_launch.get(words.as_shown(one)))}
    helpers: dict[str, Any] = {
        "words": words,
        "summaries": summaries,
        "matrix": matrix,
        "anchor": lambda shown: anchors.get(id(shown)),
        "heat": _heat,
        "shown_buffers": functools.partial(diagnosis.largest, verbose=view.verbose, most=2 * _COLORS),
        "listing": _listing,
        "after": lambda section: _after(section, report, view),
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
        closing=_text(view, lambda page: passages.draw_closing(page, report)),
        version=__version__,
    )
    # As ASCII it is right in whatever encoding it is printed.
    return page.encode("ascii", "xmlcharrefreplace").decode() + "\n"


def _heat(cell: matrix.Cell, device: Device) -> str:
    if cell.verdict != "fits" or cell.is_failure:
        return "fails" if cell.is_failure else "excused" if cell.verdict in ("fails", "broken") else cell.verdict
    share = (cell.launch.required or 0) / max(device.shared_memory, 1) if cell.launch else 0
    return f"heat{sum(share > step for step in _HEAT)}"


def _listing(launch: Launch, buffers: list[Buffer]) -> list[tuple[str, list[_Line]]]:
    """A report from before excerpts were saved still has each buffer's own line."""
    stretches = [(one.file, one.line, one.text.split("\n")) for one in launch.excerpts]
    for buffer in () if stretches else {one.source: one for one in buffers}.values():
        file, _, line = (buffer.source or "").rpartition(":")
        stretches += [(file, int(line), [buffer.code])] if buffer.code and line.isdecimal() else []
    listing = []
    for file, first, texts in stretches:
        lines = [
            _Line(number, text, [n for n, one in enumerate(buffers) if one.source == site], site == launch.site)
            for number, text in enumerate(texts, first)
            for site in [f"{file}:{number}"]
        ]
        listing += [(file, lines)] if any(line.buffers or line.is_site for line in lines) else []
    return listing


def _after(section: Section, report: Report, view: View) -> str:
    return _text(view, lambda page: passages.draw_after_findings(page, section, report))


def _text(view: View, draw: Callable[[Page], None]) -> str:
    page = Page(View(width=120, verbose=view.verbose))
    draw(page)
    return page.finish().strip("\n")
