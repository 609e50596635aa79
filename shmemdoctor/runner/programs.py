"""Checks the script or module that the user named, and describes it for a probe."""

import os
from collections.abc import Sequence
from pathlib import Path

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
