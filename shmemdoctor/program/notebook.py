"""Runs a notebook cell by cell through IPython, so that each line of code is known by its cell."""

import ast
import linecache
import os
import sys
from pathlib import Path
from typing import Any

from IPython.core.compilerop import CachingCompiler
from IPython.core.interactiveshell import InteractiveShell
from traitlets.config import Config

from shmemdoctor.source import sites
from shmemdoctor.store.files import NotebookCell, read_cells


def run_notebook(path: str, scratch: Path) -> None:
    cells = read_cells(Path(path))
    os.chdir(os.path.dirname(path))  # as Jupyter does
    sys.path.insert(0, os.getcwd())
    os.environ.setdefault("MPLBACKEND", "agg")
    # With no `_` or `Out`, a cell's last value is only shown.
    settings = Config(HistoryManager={"enabled": False}, InteractiveShell={"cache_size": 0})
    shell = _Shell.instance(config=settings, ipython_dir=str(scratch), compiler_class=_Compiler)
    for cell in cells:
        shell.compile.begin(cell, sites.cell_name(path, cell.number))
        result = shell.run_cell(cell.source)
        error = result.error_before_exec or result.error_in_exec or shell.swallowed
        if error and not cell.may_raise:
            raise error
        shell.swallowed = None


class _Shell(InteractiveShell):  # type: ignore[misc]
    swallowed: BaseException | None = None
    """A magic such as `%%capture` shows an error of its code, and then ends as if there had been none."""

    def showtraceback(self, *_: Any, **__: Any) -> None:
        self.swallowed = sys.exc_info()[1]

    showsyntaxerror = showtraceback

    def enable_gui(self, gui: Any = None) -> None:
        pass

    def system(self, command: str) -> None:
        self.system_raw(command)


class _Compiler(CachingCompiler):  # type: ignore[misc]
    """A magic compiles its code apart from the cell. Each such piece gets a name of its own, and the cell's lines."""

    def begin(self, cell: NotebookCell, name: str) -> None:
        self._lines, self._name, self._pieces = cell.source.splitlines(), name, 0
        _remember(name, cell.source)

    def ast_parse(self, source: str, filename: str = "<unknown>", symbol: str = "exec") -> ast.AST:
        name = sites.piece_name(self._name, self._pieces)
        source = "\n" * self._lines_before() + source
        self._pieces += 1
        _remember(name, source)
        tree: ast.AST = super().ast_parse(source, name, symbol)
        for node in ast.walk(tree):
            if hasattr(node, "lineno"):
                vars(node)["piece"] = name
        return tree

    def __call__(self, source: Any, filename: str, symbol: str, **options: Any) -> Any:
        nodes = ast.walk(source) if isinstance(source, ast.AST) else ()
        name = next((vars(node)["piece"] for node in nodes if "piece" in vars(node)), filename)
        return super().__call__(source, name, symbol, **options)

    def _lines_before(self) -> int:
        """IPython drops the blank lines at the start of a cell, and of a cell magic's body."""
        running = (frame for frame in sites.frames() if sites.without_piece(frame.f_code.co_filename) == self._name)
        start = next((frame.f_lineno for frame in running), 0)
        if start and not self._lines[min(start, len(self._lines)) - 1].lstrip().startswith("%%"):
            return start - 1
        return next((number for number, line in enumerate(self._lines[start:], start) if line.strip()), start)


def _remember(name: str, source: str) -> None:
    linecache.cache[name] = (len(source), None, [f"{line}\n" for line in source.split("\n")], name)
