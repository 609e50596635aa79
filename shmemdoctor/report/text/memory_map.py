"""Draws the buffers of a launch against the limit."""

from shmemdoctor.model import Buffer, Launch
from shmemdoctor.report import words
from shmemdoctor.report.page import Page, Part

_MAX_BUFFERS = 6
_BAR = 20


def largest(launch: Launch, *, verbose: bool, most: int = _MAX_BUFFERS) -> list[Buffer]:
    """Returns the buffers that are worth showing, in their own order. The one that ends last is always among them."""
    total = max((buffer.offset + buffer.size for buffer in launch.buffers), default=0)
    ranked = sorted(launch.buffers, key=lambda buffer: (buffer.offset + buffer.size < total, -buffer.size))
    ranked = ranked[:1] + [buffer for buffer in ranked[1:] if buffer.size * 50 >= total]
    return [buffer for buffer in launch.buffers if verbose or any(buffer is one for one in ranked[:most])]


def draw(page: Page, launch: Launch, limit: int) -> None:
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
