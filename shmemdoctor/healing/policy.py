"""Holds what the user has asked to have healed in this process."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from shmemdoctor.errors import ShmemdoctorError
from shmemdoctor.healing import telling

if TYPE_CHECKING:
    from shmemdoctor.files.fixes import Entry, HealEntry
    from shmemdoctor.model import Choice, Heal


@dataclass
class Policy:
    covers_all: bool = False
    named: set[str] = field(default_factory=set)
    """A fixes file has a heal for each of these kernels."""
    always: set[str] = field(default_factory=set)
    """These are healed even where the program catches their error."""
    prefer: "Choice | None" = None
    write_fixes: str | None = None

    def covers(self, name: str) -> bool:
        return self.covers_all or name in self.named or name in self.always

    def record(self, name: str, heal: "Heal") -> None:
        if self.write_fixes:
            from shmemdoctor.files.fixes import HealEntry

            self.save(HealEntry(name, name in self.always, telling.summary_of(heal)))

    def save(self, entry: "Entry | HealEntry") -> None:
        """Adds an entry to the fixes file. This happens in the middle of a launch, which nothing here may stop."""
        from shmemdoctor.files.fixes import add_fixes

        try:
            add_fixes([entry], (), Path(self.write_fixes or ""))
        except ShmemdoctorError as error:
            telling.say(f"warning: a heal was not saved: {error}")
