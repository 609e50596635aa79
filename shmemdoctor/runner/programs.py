"""Naming the Python programs that the tool starts."""

import os
import sys
from collections.abc import Sequence
from pathlib import Path

import shmemdoctor
from shmemdoctor.errors import UsageError
from shmemdoctor.protocol import Program


def program_for(script: str | Path, arguments: Sequence[str], *, module: bool, folder: Path | None = None) -> Program:
    words, where = tuple(map(str, arguments)), str(folder) if folder else None
    if module:
        if not all(part.replace("-", "_").isidentifier() for part in str(script).split(".")):
            raise UsageError(f"{str(script)!r} is not the name of a module")
        return Program("module", str(script), words, where)
    path = folder / script if folder else Path(script)
    name = path if folder else script
    if not path.is_file():
        raise UsageError(f"{name} is a folder, not a script" if path.is_dir() else f"there is no script {name}")
    if not os.access(path, os.R_OK):
        raise UsageError(f"cannot read {name}: permission denied")
    return Program("script", os.path.abspath(path), words, where)


def python_calling(module: str) -> list[str]:
    """Without the working folder on the path: a file there must not stand in for torch or for this package."""
    path = "sys.path[:] = [*filter(None, sys.path), sys.argv.pop(1)]"
    home = str(Path(shmemdoctor.__file__).parent.parent)
    return [sys.executable, "-c", f"import sys; {path}; from {module} import main; main()", home]
