"""Applies the edits of a fixes file in the user's own process."""

import contextlib
import tempfile
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from shmemdoctor import languages
from shmemdoctor.files.fixes import Entry
from shmemdoctor.files.footprint_cache import cache_folder
from shmemdoctor.model import Footprint
from shmemdoctor.protocol import DEFAULT_TIMEOUT, Plan

if TYPE_CHECKING:
    from shmemdoctor.languages.interface import Compilation, Goal


def apply_edits(entries: Sequence[Entry], on_stale: Callable[[str], object] | None = None) -> None:
    for name, language in languages.load_all().items():
        own = [entry for entry in entries if entry.recipe.language == (language.writes or name)]
        language.apply(own, measure_apart, on_stale)


def measure_apart(compilation: "Compilation", goal: "Goal") -> Footprint:
    """A launch that no entry has seen may crash the compiler, so it is measured in a disposable fork."""
    from shmemdoctor.examination.measuring import Measurer

    with tempfile.TemporaryDirectory(prefix="shmemdoctor-", ignore_cleanup_errors=True) as folder:
        measurer = Measurer(Plan((), folder, str(cache_folder()), 1, DEFAULT_TIMEOUT), None)
        with contextlib.closing(measurer.pool):
            return measurer.measure_one(compilation, goal)
