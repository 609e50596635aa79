"""Picks the entries of a fixes file that hold in this process, and tells the user what is done with them."""

import functools
import sys
from collections.abc import Callable

from shmemdoctor.store.fixes import Entry


@functools.cache
def say(text: str) -> None:
    """Prints each distinct text once, on standard error."""
    print(f"shmemdoctor: {text}", file=sys.stderr)


def warn(text: str) -> None:
    say(f"warning: {text}")


def stale_text(kernel: str, reason: str) -> str:
    return f"the fix for {kernel} is stale and is not applied: it {reason}; write it again with --write-fixes"


def current_entries(
    entries: list[Entry],
    arch: str,
    compiler: str,
    version: str,
    is_source: Callable[[str], bool],
    on_stale: Callable[[str], object],
) -> list[Entry]:
    """The entries are for one kernel. If none is left, `on_stale` is told why."""
    conditions: list[tuple[Callable[[Entry], bool], str]] = [
        (lambda entry: entry.arch == arch, f"is for {entries[0].arch}, and this GPU is {arch}"),
        (lambda entry: entry.triton == version, f"is for another {compiler} than {version}"),
        (lambda entry: is_source(entry.recipe.source), "is for another version of its source"),
    ]
    for holds, reason in conditions:
        kernel, entries = entries[0].recipe.kernel, list(filter(holds, entries))
        if not entries:
            on_stale(stale_text(kernel, reason))
            break
    return entries
