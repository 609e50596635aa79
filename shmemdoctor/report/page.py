"""Styled, wrapped lines of plain text. Nothing that is written here is ever read as markup."""

import io
from collections.abc import Sequence

from rich.console import Console
from rich.table import Table
from rich.text import Text

from shmemdoctor.report import View
from shmemdoctor.report.words import printable

Part = str | tuple[str, str]
"""Text, or text and its style."""

STYLES = {
    "fits": "green",
    "fails": "bold red",
    "broken": "bold magenta",
    "incomplete": "yellow",
    "not_applicable": "dim",
}
_ASCII = str.maketrans(
    {"→": "->", "×": "x", "█": "#", "▓": "!", "░": ".", "│": "|", "✗": "x", "…": "...", "·": "*", "ᵀ": "^T"}
)


class Page:
    def __init__(self, view: View) -> None:
        self.view = view
        self._buffer = io.StringIO()
        self._console = Console(
            file=self._buffer,
            width=view.width,
            height=25,
            force_terminal=view.color,
            color_system="standard" if view.color else None,
            legacy_windows=False,
        )

    def text(self, *parts: Part) -> Text:
        pairs = [(part, "") if isinstance(part, str) else part for part in parts]
        return Text.assemble(*((self._safe(words), style) for words, style in pairs))

    def line(self, *parts: Part, indent: int = 0, label: Part = "", hang: int | None = None) -> None:
        """Later lines hang below the first, clear of the label. Paths and numbers are never broken."""
        lead = self.text(" " * indent, label)
        hang = hang or (lead.cell_len if lead.cell_len <= 14 else indent + 2)
        current, is_fresh = lead, True
        for paragraph in self.text(*parts).split("\n", allow_blank=True):
            for word in paragraph.split(" ", include_separator=True):
                if not is_fresh and current.cell_len + len(word.plain.rstrip()) > self.view.width:
                    self.verbatim(current)
                    current = Text(" " * hang)
                current, is_fresh = current + word, False
            self.verbatim(current)
            current, is_fresh = Text(" " * hang), True

    def verbatim(self, text: Text) -> None:
        self._console.print(text, soft_wrap=True)

    def blank(self) -> None:
        if self._buffer.tell() and not self._buffer.getvalue().endswith("\n\n"):
            self._console.print()

    def table(
        self, header: Sequence[Part], rows: Sequence[Sequence[Part]], *, right: Sequence[int] = (), gap: int = 2
    ) -> None:
        table = Table(box=None, padding=(0, gap, 0, 0), pad_edge=False, show_header=bool(header), header_style="bold")
        for index in range(len(header or rows[0])):
            title = self.text(header[index]) if header else ""
            table.add_column(
                title, justify="right" if index in right else "left", overflow="fold", no_wrap=index in right
            )
        for row in rows:
            table.add_row(*map(self.text, row))
        self._console.print(table)

    def finish(self) -> str:
        return "".join(f"{line.rstrip()}\n" for line in self._buffer.getvalue().rstrip().splitlines())

    def _safe(self, words: str) -> str:
        words = printable(words).expandtabs(4)
        return words if self.view.unicode else words.translate(_ASCII).encode("ascii", "backslashreplace").decode()
