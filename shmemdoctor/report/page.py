"""Collects styled, wrapped lines of plain text. Nothing that is written here is ever read as markup."""

import re
from collections.abc import Callable, Sequence

from rich.cells import cell_len

from shmemdoctor.report import View
from shmemdoctor.report.words import printable

Part = str | tuple[str, str]
"""A part is a text, or a text and its style."""

STYLES = {
    "fits": "green",
    "fails": "bold red",
    "broken": "bold magenta",
    "incomplete": "yellow",
    "not_applicable": "dim",
}
NOTE, HELP, ARROW = ("note: ", "bold cyan"), ("help: ", "bold green"), ("--> ", "bold blue")
_ASCII = str.maketrans({"→": "->", "×": "x", "█": "#", "▓": "!", "│": "|", "✗": "x", "…": "...", "·": ".", "ᵀ": "^T"})
_LONGEST_HANG = 14
# A GPU's name, a change and an error's figures are each read, and searched for, as one word.
_WORD = re.compile(r"\n|(?:RTX |\S+ \d+ (?:→|->) |Required: \d+, Hardware limit: )?[^ \n]+(?: (?:[KM]i)?B\b\S*)? *| +")


def style_of(verdict: str, *, is_failure: bool) -> str:
    """A launch that fits, but has grown or lacks headroom, looks like one that fails."""
    return STYLES["fails" if is_failure and verdict == "fits" else verdict]


class Page:
    """Collects the lines. Most of rich is loaded only for colour and tables, so that listings start at once."""

    def __init__(self, view: View) -> None:
        self.view = view
        self._lines: list[str] = []

    def line(self, *parts: Part, indent: int = 0, label: Part = "", hang: int | None = None) -> None:
        """Wraps a text, so that later lines hang clear of the label. Paths and numbers are never broken."""
        current = [self._safe(" " * indent), self._safe(label)]
        width = sum(cell_len(text) for text, _ in current)
        hang = hang or (width if width <= _LONGEST_HANG else indent + 2)
        is_fresh = True
        for text, style in map(self._safe, parts):
            for word in _WORD.findall(text):
                if word == "\n" or (not is_fresh and width + cell_len(word.rstrip()) > self.view.width):
                    self._emit(current)
                    current, width, word = [(" " * hang, "")], hang, word.strip("\n")
                current.append((word, style))
                width, is_fresh = width + cell_len(word), not word
        self._emit(current)

    def paragraph(self, *parts: Part, label: Part = "", indent: int = 0) -> None:
        """Writes a line below a blank one."""
        self.blank()
        self.line(*parts, label=label, indent=indent)

    def verbatim(self, *parts: Part) -> None:
        self._emit([self._safe(part) for part in parts])

    def blank(self) -> None:
        if self._lines and self._lines[-1]:
            self._lines.append("")

    def table(
        self,
        header: Sequence[Part],
        rows: Sequence[Sequence[Part]],
        *,
        right: Sequence[int] = (),
        gap: int = 2,
        indent: int = 0,
    ) -> None:
        from rich.console import Console
        from rich.table import Table
        from rich.text import Text

        table = Table(box=None, padding=(0, gap, 0, 0), pad_edge=False, header_style="bold")
        for index, title in enumerate(header):
            is_figure = index in right
            table.add_column(
                Text(*self._safe(title)), justify="right" if is_figure else "left", overflow="fold", no_wrap=is_figure
            )
        for row in rows:
            table.add_row(*(Text(*self._safe(cell)) for cell in row))
        for segments in Console(width=self.view.width - indent, height=25).render_lines(table, pad=False):
            self._emit([(" " * indent, ""), *((segment.text, str(segment.style or "")) for segment in segments)])

    def finish(self) -> str:
        return "\n".join(self._lines).rstrip() + "\n"

    def _emit(self, pieces: Sequence[tuple[str, str]]) -> None:
        self._lines.append("".join(self._styled(text, style) for text, style in pieces).rstrip())

    def _styled(self, text: str, style: str) -> str:
        if not (self.view.color and style and text.strip()):
            return text
        from rich.style import Style

        return Style.parse(style).render(text)

    def _safe(self, part: Part) -> tuple[str, str]:
        text, style = (part, "") if isinstance(part, str) else part
        text = printable(text).expandtabs(4)
        if not self.view.unicode:
            text = text.translate(_ASCII).encode("ascii", "backslashreplace").decode()
        return text, style


def quoted(view: View, draw: Callable[[Page], None]) -> str:
    """Returns what `draw` puts on a page of its own, for another format to quote."""
    page = Page(view)
    draw(page)
    return page.finish().strip("\n")
