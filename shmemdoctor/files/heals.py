"""Remembers heals in the cache, as one fixes file for each kernel, GPU, Triton and preference."""

import contextlib
import hashlib
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import get_args

from shmemdoctor.errors import UsageError
from shmemdoctor.files.fixes import Entry, add_fixes, read_fixes, stored_vetoes
from shmemdoctor.files.footprint_cache import cache_folder
from shmemdoctor.model import Choice, Device, Veto

FOLDER = "heals-1"


class Heals:
    """Where the cache cannot be written, heals last as long as the process."""

    def __init__(self, kernel: str, source: str, device: Device, version: str, prefer: Choice | None = None) -> None:
        name = re.sub(r"[^\w.+-]", "_", f"{kernel[:100]}-{source}-{device.arch}-{device.shared_memory}-{version}")
        endings = {None: "", **{choice: f"-{choice}" for choice in get_args(Choice)}}
        self._path = cache_folder() / FOLDER / f"{name}{endings[prefer]}.toml"
        self._relatives = [self._path.with_name(f"{name}{ending}.toml") for ending in endings.values()]
        self.entries: list[Entry] = []
        self.vetoes: tuple[Veto, ...] = ()

    @contextlib.contextmanager
    def claimed(self) -> Iterator[None]:
        """Waits while another process searches, and then knows what that has found."""
        with self._locked(".lock"):
            try:
                stored = (one for path in self._relatives for one in stored_vetoes(path))
                self.vetoes = tuple(dict.fromkeys((*self.vetoes, *stored)))
                self._take(read_fixes(self._path) if self._path.exists() else ())
            except UsageError:  # it is damaged, and is found again
                with contextlib.suppress(OSError):
                    self._path.unlink()
            yield

    def add(self, entries: Sequence[Entry], vetoes: Sequence[Veto]) -> None:
        self.vetoes = (*self.vetoes, *vetoes)
        self._take(entries)
        with contextlib.suppress(UsageError):
            add_fixes(entries, vetoes, self._path)

    def is_untold(self, entry: Entry, run_id: str) -> bool:
        """Returns True to the first process of a run that asks."""
        line = f"{run_id} {hashlib.sha256(repr(entry.launch).encode()).hexdigest()}"
        with self._locked(".told") as path, contextlib.suppress(OSError):
            if line in (told := path.read_text().splitlines()):
                return False
            path.write_text("".join(f"{one}\n" for one in (*told[-200:], line)))
        return True

    def _take(self, entries: Sequence[Entry]) -> None:
        barred = {veto.knob for veto in self.vetoes}
        by_launch = {entry.launch: entry for entry in (*self.entries, *entries)}
        self.entries = [entry for entry in by_launch.values() if barred.isdisjoint(entry.recipe.change)]

    @contextlib.contextmanager
    def _locked(self, suffix: str) -> Iterator[Path]:
        import fcntl  # Windows lacks it, and can still list the cache

        with contextlib.ExitStack() as stack:
            with contextlib.suppress(OSError):
                self._path.parent.mkdir(parents=True, exist_ok=True)
                file = stack.enter_context(self._path.with_suffix(suffix).open("a"))
                fcntl.flock(file, fcntl.LOCK_EX)
                stack.callback(fcntl.flock, file, fcntl.LOCK_UN)  # a fork may hold the file open for longer
            yield self._path.with_suffix(suffix)


def remembered() -> Iterator[tuple[Entry, int]]:
    """Yields each heal, with its share of its file's bytes."""
    for path in sorted((cache_folder() / FOLDER).glob("*.toml")):
        with contextlib.suppress(UsageError, OSError):
            entries = read_fixes(path)
            yield from ((entry, path.stat().st_size // len(entries)) for entry in entries)
