"""Sums up what the sandboxes of a run have thrown away."""

import os
from collections.abc import Sequence
from pathlib import Path

from shmemdoctor.model import Sandbox
from shmemdoctor.protocol import Contained

_MOST_LISTED = 100


def sandbox_of(starts: Sequence[Contained]) -> Sandbox | None:
    """The paths in the working folder come first, since they are the likeliest to be the program's results."""
    if not starts:
        return None
    paths = {_shown(Path(path)) for start in starts for path in start.discarded}
    listed = sorted(paths, key=lambda path: (path.startswith("/"), path.startswith("~"), path))
    return Sandbox(starts[-1].protection, tuple(listed[:_MOST_LISTED]), len(listed))


def _shown(path: Path) -> str:
    for folder, name in ((Path.cwd(), ""), (Path(os.path.realpath(os.path.expanduser("~"))), "~")):
        if path.is_relative_to(folder) and folder != folder.parent:
            return str(name / path.relative_to(folder))
    return str(path)
