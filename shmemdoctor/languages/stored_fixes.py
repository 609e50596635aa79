"""Finds the entries of a fixes file that hold for a kernel in this process, and tells the user what is done with them.

Every language does that in this way, and keeps only how it puts an entry's setting on a launch.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from shmemdoctor.healing import telling
from shmemdoctor.healing.telling import Message, Text
from shmemdoctor.store.fixes import EditEntry


class Conditions(NamedTuple):
    """Holds what must be the same as when an entry was written. An entry for other conditions is stale."""

    arch: str
    version: str
    source: str

    @classmethod
    def of(cls, entry: EditEntry) -> "Conditions":
        return cls(entry.arch, entry.version, entry.recipe.source)

    def holding(self, entries: Sequence[EditEntry]) -> list[EditEntry]:
        """Returns the entries that were written under these conditions."""
        return [entry for entry in entries if self.of(entry) == self]


@dataclass(frozen=True)
class StoredFixes:
    """Holds the entries that one language applies."""

    language_title: str
    entries: Sequence[EditEntry] = ()
    on_warning: Callable[[str], object] | None = None
    """`check` puts the warnings into its report with this. Otherwise they are printed."""

    def of_kernel(self, name: str, file: str) -> list[EditEntry]:
        return [entry for entry in self.entries if (entry.recipe.kernel, entry.recipe.file) == (name, file)]

    def current(
        self,
        entries: Sequence[EditEntry],
        now: Conditions,
        wording: Callable[[EditEntry, Conditions], Text] | None = None,
    ) -> list[EditEntry]:
        """Returns those of one kernel's entries that hold now, and warns if all are stale."""
        holding = now.holding(entries)
        if entries and not holding:
            self.warn(wording(entries[0], now) if wording else self._why_stale(entries, now))
        return holding

    def warn(self, text: Text) -> None:
        (self.on_warning or telling.warn)(text)

    def _why_stale(self, entries: Sequence[EditEntry], now: Conditions) -> Text:
        versions = [written.version for written in map(Conditions.of, entries) if written.arch == now.arch]
        if not versions:
            reason = f"is for {entries[0].arch}, and this GPU is {now.arch}"
        elif now.version not in versions:
            reason = f"is for another {self.language_title} than {now.version}"
        else:
            reason = "is for another version of its source"
        return Message.STALE_FIX.text(kernel=entries[0].recipe.kernel, reason=reason)


def tell_of_use(entry: EditEntry, message: Message = Message.LAUNCHED_WITH_FIX) -> None:
    telling.say_once(message.text(kernel=entry.recipe.kernel, subject=entry.subject, change=entry.change))
