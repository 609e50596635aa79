"""Finds a launch and its arguments in a Python file, and edits the file, keeping its encoding and its line ends."""

import ast
import difflib
import io
import re
import tokenize
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from shmemdoctor.source.syntax import called_name

# A call of one of these has no effect, so a patch may make it a second time.
_BUILT_IN = {"min", "max", "len", "int", "bool", "abs", "getattr", "isinstance", "hasattr", "str", "float", "get"}
_ARITHMETIC = {"cdiv", "next_power_of_2", "ceil", "log2", "bit_length"}
_OF_TENSORS = {"size", "stride", "dim", "numel", "element_size", "is_contiguous"}
_PURE_CALLS = _BUILT_IN | _ARITHMETIC | _OF_TENSORS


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
        """Returns a node's indent, or None if something else stands before it on its line."""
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
        return start + len(self.text[start : start + column].encode()[:column].decode())


def _quoted(name: str) -> bytes:
    """Quotes a file's name as git does."""
    data = name.encode(errors="surrogateescape")
    escaped = re.sub(rb'[^ -~]|["\\]', lambda found: b"\\%03o" % found[0][0], data)
    return b'"%s"' % escaped if escaped != data or b" " in data else data


class Site:
    """Holds a launch in the source, and the expression that gives each of its kernel's arguments."""

    def __init__(self, file: SourceFile, line: int, signature: ast.arguments) -> None:
        parameters = [parameter.arg for parameter in (*signature.posonlyargs, *signature.args)]
        defaults: list[tuple[str, Any]] = list(zip(reversed(parameters), reversed(signature.defaults), strict=False))
        defaults += zip((parameter.arg for parameter in signature.kwonlyargs), signature.kw_defaults, strict=True)
        self._defaults = {name: node.value for name, node in defaults if isinstance(node, ast.Constant)}
        every: Iterator[Any] = (node for node in ast.walk(file.tree) if isinstance(node, ast.Call))
        calls = [one for one in every if isinstance(one.func, ast.Subscript) and one.lineno <= line <= one.end_lineno]
        if len(calls) != 1:
            raise UnpatchableError("its line is not one launch of the form kernel[grid](...)")
        self.call = calls[0]
        around = list(file.around(self.call))
        self.file, self.statement = file, next(node for node in around if isinstance(node, ast.stmt))
        if around[0] is not self.statement or not isinstance(self.statement, (ast.Expr, ast.Assign, ast.Return)):
            raise UnpatchableError("the launch is part of a larger expression")
        if file.indent_of(self.statement) is None:
            raise UnpatchableError("the launch does not start its line")
        scopes = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Module)
        self.scope = next(node for node in around if isinstance(node, scopes))
        if self._may_vary(self.call.func.value):
            raise UnpatchableError("its line may launch other kernels too")
        self.top = [self.statement, *around][-2]
        self.spread = [keyword.value for keyword in self.call.keywords if keyword.arg is None]
        stars = [number for number, node in enumerate(self.call.args) if isinstance(node, ast.Starred)]
        plain = self.call.args[: min(stars, default=None)]
        self.given: dict[str, ast.expr] = dict(zip(parameters, plain, strict=False))
        self.given |= {keyword.arg: keyword.value for keyword in self.call.keywords if keyword.arg}
        self._hidden = set(parameters) - self.given.keys() if stars else set()

    def expression(self, name: str, value: object) -> str | None:
        """Returns source that gives the argument again, or None if it always has this value here."""
        if name in self._hidden or (name not in self.given and len(self.spread) > 1):
            raise UnpatchableError(f"{name} is passed among unpacked arguments")
        if name in self.given:
            return None if isinstance(self.given[name], ast.Constant) else self.again(self.given[name])
        # An option that is left out has the value that was seen, unless the GPU's default is another.
        usual = self._defaults.get(name, value if name.startswith("num_") else None)
        fallback = "" if usual is None else f", {usual!r}"
        return f'{self.again(self.spread[0])}.get("{name}"{fallback})' if self.spread else None

    def _may_vary(self, kernel: ast.expr) -> bool:
        """A kernel that a variable or a parameter names may be another one at the next call."""
        root = kernel
        while isinstance(root, ast.Attribute):
            root = root.value
        if not isinstance(root, ast.Name):
            return True
        parameters = () if isinstance(self.scope, ast.Module) else ast.walk(self.scope.args)
        if any(getattr(node, "arg", None) == root.id for node in parameters):
            return True
        names = (node for node in ast.walk(self.scope) if isinstance(node, ast.Name))
        stores = [node for node in names if node.id == root.id and isinstance(node.ctx, ast.Store)]
        values = [getattr(next(self.file.around(node)), "value", None) for node in stores]
        is_made_here = isinstance(self.scope, ast.Module) and all(isinstance(value, ast.Call) for value in values)
        return bool(stores) and not (len(stores) == 1 and is_made_here)

    def again(self, node: ast.expr) -> str:
        """Returns the expression as an operand. It will be evaluated once more, so it must have no effect."""
        for part in ast.walk(node):
            may_have_effect = isinstance(part, ast.Call) and called_name(part) not in _PURE_CALLS
            if may_have_effect or isinstance(part, (ast.NamedExpr, ast.Await, ast.Yield)):
                raise UnpatchableError(f"`{ast.unparse(node)}` would have to be evaluated twice")
        is_loose = isinstance(node, (ast.IfExp, ast.BoolOp, ast.Compare, ast.UnaryOp, ast.Lambda))
        return f"({ast.unparse(node)})" if is_loose else ast.unparse(node)

    def fresh(self, name: str) -> str:
        """Returns a name that the function does not use."""
        nodes = list(ast.walk(self.scope))
        used = {node.id for node in nodes if isinstance(node, ast.Name)}
        used |= {node.arg for node in nodes if isinstance(node, ast.arg)}
        options = (name, f"fitting_{name}", *(f"fitting_{name}_{number}" for number in range(2, len(used) + 3)))
        return next(option for option in options if option not in used)
