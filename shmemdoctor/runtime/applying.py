"""Applies a fixes file in the user's own process."""

from collections.abc import Callable
from pathlib import Path

from shmemdoctor import languages
from shmemdoctor.files.fixes import read_fixes


def apply_fixes(path: str | Path, on_stale: Callable[[str], object] | None = None) -> None:
    entries = read_fixes(Path(path))
    for language in languages.load_all().values():
        language.apply(entries, on_stale)
