"""Edits a Python file by the positions of its syntax, and keeps its encoding, its line ends and all else."""

import ast
import difflib
import io
import re
import tokenize
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple


class UnpatchableError(Exception):
    """The source cannot be edited safely, for the reason in the message."""


class Splice(NamedTuple):
    """Replaces the characters from `start` to `end`."""

    start: int
    end: int
    text: str


class SourceFile:
    def __init__(self, path: Path) -> None:
        if path.suffix != ".py" or not path.is_file():
            raise UnpatchableError("it is not in a Python file")
        self.path = path
        try:
            self._bytes = path.read_bytes()
            self._encoding, _ = tokenize.detect_encoding(io.BytesIO(self._bytes).readline)
            self.text = self._bytes.decode(self._encoding)
            self.tree = ast.parse(self.text)
        except (OSError, SyntaxError, ValueError) as error:
            raise UnpatchableError(f"its file cannot be read ({error})") from None
        self._starts = [0, *(found.end() for found in re.finditer(r"\r\n|\r|\n", self.text))]
        self._newline = "\r\n" if "\r\n" in self.text else "\n"
        self._parents = {child: node for node in ast.walk(self.tree) for child in ast.iter_child_nodes(node)}

    def span(self, node: Any) -> tuple[int, int]:
        return self._offset(node.lineno, node.col_offset), self._offset(node.end_lineno, node.end_col_offset)

    def text_of(self, node: ast.AST) -> str:
        return self.text[slice(*self.span(node))].replace(self._newline, "\n")

    def replacing(self, node: ast.AST, text: str) -> Splice:
        return Splice(*self.span(node), text)

    def line_start(self, line: int) -> int:
        return self._starts[line - 1] if line <= len(self._starts) else len(self.text)

    def indent_of(self, node: Any) -> str | None:
        """Returns None if something else stands before it on its line."""
        before = self.text[self.line_start(node.lineno) : self.span(node)[0]]
        return None if before.strip() else before

    def above(self, statement: Any, lines: Iterable[str]) -> Splice:
        """Puts the lines before a statement, and before its decorators and the comment that leads into it."""
        line = min(node.lineno for node in (statement, *getattr(statement, "decorator_list", ())))
        indent = self.indent_of(statement) or ""
        while line > 3 and self.text[self.line_start(line - 1) :].startswith(f"{indent}# "):
            line -= 1
        text = "".join(f"{indent}{one}\n" if one else "\n" for one in lines)
        return Splice(self.line_start(line), self.line_start(line), text)

    def around(self, node: ast.AST) -> Iterator[ast.AST]:
        """Yields what holds the node, from the inside out."""
        while node in self._parents:
            yield (node := self._parents[node])

    def edited(self, splices: Iterable[Splice]) -> bytes:
        text, limit = self.text, len(self.text)
        for start, end, new in sorted(dict.fromkeys(splices), key=lambda one: one[:2])[::-1]:
            if end > limit:
                raise UnpatchableError("two edits of its file overlap")
            text, limit = text[:start] + new.replace("\n", self._newline) + text[end:], start
        return text.encode(self._encoding)

    def diff(self, edited: bytes, name: str) -> bytes:
        old, new = (re.findall(rb"[^\n]*\n|[^\n]+", data) for data in (self._bytes, edited))
        lines = difflib.diff_bytes(difflib.unified_diff, old, new, _quoted(f"a/{name}"), _quoted(f"b/{name}"))
        return b"".join(line if line.endswith(b"\n") else line + b"\n\\ No newline at end of file\n" for line in lines)

    def _offset(self, line: int, column: int) -> int:
        """The syntax tree counts columns in bytes of UTF-8."""
        start = self.line_start(line)
        return start + len(self.text[start : start + column].encode()[:column].decode())


def _quoted(name: str) -> bytes:
    """Quotes a file's name as git does."""
    data = name.encode(errors="surrogateescape")
    escaped = re.sub(rb'[^ -~]|["\\]', lambda found: b"\\%03o" % found[0][0], data)
    return b'"%s"' % escaped if escaped != data or b" " in data else data
