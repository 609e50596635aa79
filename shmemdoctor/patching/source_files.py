"""Edits a Python file in its own style: its quotes, its indentation, its width, its line ends and its encoding."""

import ast
import difflib
import io
import re
import textwrap
import tokenize
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from shmemdoctor.store.paths import installed_root

_WIDTHS = (88, 100, 120)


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
        self.global_names = names_bound_by(self.tree.body)
        texts = (node for node in self._parents if isinstance(node, ast.Constant) and isinstance(node.value, str))
        openings = [self.text[start : start + 2] for start, _ in map(self.span, texts)]
        quotes = [opening[0] for opening in openings if opening not in ('""', "''")]
        self._quote = "'" if quotes.count("'") > quotes.count('"') else '"'
        blocks = (node.body[0] for node in self.tree.body if isinstance(getattr(node, "body", None), list))  # type: ignore[attr-defined]
        self.step = next(filter(None, map(self.indent_of, blocks)), "    ")
        longest = max(map(len, self.text.splitlines()), default=0)
        self.width = next((width for width in _WIDTHS if longest <= width), _WIDTHS[-1])

    def literal(self, value: object) -> str:
        return self.unparsed(ast.Constant(value))  # type: ignore[arg-type]

    def unparsed(self, node: ast.AST) -> str:
        text = ast.unparse(node)
        is_simple = '"' not in text and "\\" not in text
        return text.replace("'", self._quote) if is_simple else text

    def comment(self, sentences: Iterable[str], indent: str) -> list[str]:
        """Returns the lines without their indent. Only printable ASCII is kept, which every encoding has."""
        texts = (re.sub(r"[^ -~]", "?", sentence) for sentence in dict.fromkeys(sentences))
        width = max(40, self.width - len(indent.expandtabs(4)) - 2)
        return [f"# {line}" for text in texts for line in textwrap.wrap(text, width)]

    def span(self, node: Any) -> tuple[int, int]:
        return self._offset(node.lineno, node.col_offset), self._offset(node.end_lineno, node.end_col_offset)

    def text_of(self, node: ast.AST) -> str:
        return self.text[slice(*self.span(node))].replace(self._newline, "\n")

    def replacing(self, node: ast.AST, text: str) -> Splice:
        return Splice(*self.span(node), text)

    def line_start(self, line: int) -> int:
        return self._starts[line - 1] if line <= len(self._starts) else len(self.text)

    def indent_of(self, node: Any) -> str | None:
        """Returns a node's indent, or None if something else stands before it on its line."""
        before = self.text[self.line_start(node.lineno) : self.span(node)[0]]
        return None if before.strip() else before

    def margin_of(self, node: Any) -> str:
        """Returns the indent of the line on which a node starts."""
        before = self.text[self.line_start(node.lineno) : self.span(node)[0]]
        return before[: len(before) - len(before.lstrip())]

    def block_of(self, statement: ast.AST) -> list[ast.stmt]:
        blocks = (part for _, part in ast.iter_fields(self._parents[statement]) if isinstance(part, list))
        return next(block for block in blocks if statement in block)

    def indent_for(self, statement: ast.stmt) -> str:
        """Returns the indent that a statement has, or would have on a line of its own."""
        first = self.block_of(statement)[0]
        indent = self.indent_of(first)
        return self.margin_of(self._parents[first]) + self.step if indent is None else indent

    def above(self, statement: ast.stmt, lines: Iterable[str]) -> list[Splice]:
        """Puts the lines before a statement, and before the comment that leads into it. A shared line is broken up."""
        indent, line, block = self.indent_for(statement), statement.lineno, self.block_of(statement)
        text = "".join(f"{indent}{one}\n" for one in lines)
        if self.indent_of(statement) is not None:
            while line > 3 and self.text.startswith(f"{indent}# ", self.line_start(line - 1)):
                line -= 1
            return [Splice(self.line_start(line), self.line_start(line), text)]
        breaks = {block[0]: ""} if self.indent_of(block[0]) is None else {}
        starts = {self.span(node)[0]: new for node, new in {**breaks, statement: text}.items()}
        return [Splice(len(self.text[:at].rstrip(" \t;")), at, f"\n{new}{indent}") for at, new in starts.items()]

    def around(self, node: ast.AST) -> Iterator[ast.AST]:
        """Yields what holds the node, from the inside out."""
        while node in self._parents:
            node = self._parents[node]
            yield node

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
        return start + len(self.text[start : start + column].encode()[:column].decode(errors="ignore"))


def import_root(file: Path) -> Path:
    """Returns the folder that holds a file's package. The folders inside a package need no `__init__.py`."""
    packages = [folder for folder in file.parents if (folder / "__init__.py").exists()]
    return installed_root(file) or (packages[-1] if packages else file).parent


def names_bound_by(statements: Iterable[ast.stmt]) -> set[str]:
    """Returns what these statements import or define."""
    nodes = [part for node in statements for part in getattr(node, "names", [node])]
    names = (getattr(node, "asname", None) or getattr(node, "name", "") for node in nodes)
    return {name.partition(".")[0] for name in names if name}


def _quoted(name: str) -> bytes:
    """Quotes a file's name as git does."""
    data = name.encode(errors="surrogateescape")
    escaped = re.sub(rb'[^ -~]|["\\]', lambda found: b"\\%03o" % found[0][0], data)
    return b'"%s"' % escaped if escaped != data or b" " in data else data
