"""Lets a launch that has failed go on with a working setting, in the user's own process."""

import contextlib
import functools
import os
import sys
import threading
from dataclasses import replace
from pathlib import Path
from typing import Any

from shmemdoctor import languages
from shmemdoctor.errors import ShmemdoctorError
from shmemdoctor.files.fixes import Entry, add_fixes, entry_for
from shmemdoctor.files.heals import Heals
from shmemdoctor.languages.interface import Failure
from shmemdoctor.model import Choice, Device, Launch
from shmemdoctor.report import advice, words
from shmemdoctor.runtime.applying import measure_apart
from shmemdoctor.runtime.searching import search_for, with_limits
from shmemdoctor.source.handlers import tries_another_setting
from shmemdoctor.source.sites import Sites

_MOST_REASONS = 3


class Healer:
    def __init__(self, write_fixes: str | None, run_id: str, prefer: Choice | None) -> None:
        self._write_fixes, self._run_id, self._prefer = write_fixes, run_id, prefer
        self._lock, self._heals = threading.RLock(), functools.cache(Heals)
        self._hopeless: set[object] = set()
        self._used: set[tuple[str, ...]] = set()
        self._version = languages.load_all()["triton"].version

    def rescue(self, failure: Failure) -> tuple[Any] | None:
        """Returns the launch's result in a tuple, or None if its own error stands."""
        with self._lock:
            if failure.identity in self._hopeless:
                return None
            try:
                if tries_another_setting(failure.overflow_name if failure.excess else type(failure.error).__name__):
                    return None
                result = self._heal(failure)
            except Exception as error:
                reason = str(error) if isinstance(error, ShmemdoctorError) else f"{type(error).__name__}: {error}"
                result = [f"healing it failed ({reason})"]
            if isinstance(result, tuple):
                return result
            self._hopeless.add(failure.identity)
            if result:
                _say(f"{_trouble(failure)}, and was not healed", *result)
            return None

    def _heal(self, failure: Failure) -> tuple[Any] | list[str]:
        """Returns the result, or else the reasons. There are none where an autotuner's configs do not overflow."""
        device, version = with_limits(failure.device()), failure.version or self._version
        heals = self._heals(failure.name, failure.source, device, version, self._prefer)
        with heals.claimed():
            known = [one for one in heals.entries if one.launch in self._used or failure.is_current(one)]
            on_use = functools.partial(self._note_use, heals, _trouble(failure), known)
            if result := failure.retry(known, measure_apart, on_use):
                return result
            launch = search_for(failure, device, heals.vetoes, self._prefer)
            if failure.is_from_autotuner and launch.verdict != "fails":
                return []
            heals.add(found := _entries_for(launch, device, version), launch.vetoes)
            entries = [one for one in heals.entries if one in known or one in found]
            if launch.vetoes and self._write_fixes:
                self._write([], heals)
            if result := failure.retry(entries, measure_apart, on_use):
                return result
            for suggested in _suggestions_for(launch, device, version):
                if result := failure.retry([suggested], measure_apart, on_use):
                    heals.add([suggested], ())
                    return result
            return _diagnosis(launch)

    def _note_use(self, heals: Heals, trouble: str, known: list[Entry], entry: Entry) -> None:
        """This is called in the middle of a launch, which nothing here may stop."""
        if entry.launch in self._used:
            return
        self._used.add(entry.launch)
        if heals.is_untold(entry, self._run_id):
            how = "healed as remembered" if entry in known else "healed"
            _say(trouble, f"{how}: {entry.change}; {entry.note.partition('; ')[2]}")
        if self._write_fixes:
            self._write([entry], heals)

    def _write(self, entries: list[Entry], heals: Heals) -> None:
        try:
            add_fixes(entries, heals.vetoes, Path(self._write_fixes or ""))
        except ShmemdoctorError as error:
            _say(f"warning: {error}")


def _entries_for(launch: Launch, device: Device, version: str) -> list[Entry]:
    fix = launch.fix
    if not (fix and fix.recipe and (fix.recipe.change or fix.recipe.config)):
        return []
    if not (fix.recipe.change or fix.recipe.crashes):  # a cached winner has overflowed, and only here
        fix = replace(fix, recipe=replace(fix.recipe, reach="launch"))
    return [entry_for(launch, fix, device, version)]


def _suggestions_for(launch: Launch, device: Device, version: str) -> list[Entry]:
    note = f"needed {launch.required} of {launch.available}; torch offers these options for the same result"
    recipes = launch.generated.suggestions if launch.generated else ()
    return [Entry(recipe, device.arch, version, note, device.shared_memory) for recipe in recipes]


def _trouble(failure: Failure) -> str:
    kernel = f"{failure.name} at {words.short_site(failure.site or Sites(os.getcwd()).here())}"
    if failure.is_from_autotuner:
        return f"{kernel} has no config that works within the GPU's {failure.device().shared_memory} B of shared memory"
    if not (passed := failure.excess):
        return f"{kernel} does not compile ({' '.join(str(failure.error).split())[:200]})"
    of = f" of {passed.resource.replace('_', ' ')}" if "memory" in passed.resource else ""
    return f"{kernel} needs {words.amount(passed.required, passed.resource)}{of}, and the GPU has {passed.available}"


def _diagnosis(launch: Launch) -> list[str]:
    if fix := launch.fix:
        change = words.change_text(fix) or words.setting_text(fix.setting)
        edits = (f"{words.short_site(edit.site)}: {edit.text}" for edit in fix.edits)
        return [f"{change} fits ({fix.shared} B), but cannot be applied to this launch from outside", *edits]
    refusals = [words.refusal_text(one, launch) for one in (*launch.rejected, *launch.unproven)]
    more = "`shmemdoctor check -- COMMAND` shows where the bytes go, and what else would work"
    return [advice.no_fix_text(launch), *refusals[:_MOST_REASONS], more]


def _say(first: str, *more: str) -> None:
    with contextlib.suppress(OSError, ValueError, AttributeError):  # the program may have closed it
        sys.stderr.write(words.printable("\n  ".join((f"shmemdoctor: {first}", *more)).replace("→", "->")) + "\n")
        sys.stderr.flush()
