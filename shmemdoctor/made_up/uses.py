"""Names the forms that a made-up value can take in a program, and the uses that it can come to."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Literal, get_args

Use = Literal["shown", "filed", "kept", "kept_and_filed", "decides"]
"""A value is printed or logged, or written to a file, or is kept as a float that reports its later uses, or decides."""
Form = Literal["traced", "held", "assumed", "chosen", "plain"]
"""A value is a float that reports its uses, or is in a container whose length does not depend on it, or is right as
long as made-up values stand for finite ones, or comes from a branch so that even its type may differ, or is none."""


@dataclass
class HostRead:
    """Describes one read, and gathers what following it shows."""

    how: str
    """This names the method that reads the value."""
    value: Any = None
    """This is what the code gets, if it is a plain number."""
    excuses_asserts: bool = False
    assumes_finite: bool = False
    """This is set if the value is let past a guard for NaN or infinity."""
    would_save: bool = False
    """This is set if only the opposite value would make the code save a file."""
    would_raise: bool = False
    chooses_files: bool = False
    """This is set if the value decides whether a file is written, and so what one from before holds."""
    skipped_names: set[str] = field(default_factory=set)
    """Another value would make the code write, move or remove files with names like these."""
    steps: int = 0

    @property
    def can_be_steered(self) -> bool:
        """Tells whether the code can be given the opposite answer, so that it saves its file."""
        return type(self.value) is bool and self.would_save and not self.would_raise


def held(form: Form) -> Form:
    return form if form in ("traced", "assumed", "chosen") else "held"


def derived(form: Form) -> Form:
    return form if form in ("traced", "assumed", "chosen") else "plain"


def bare(form: Form) -> Form:
    return form if form == "assumed" else "plain"


def escaped(form: Form) -> Use:
    """Returns the use of a value that goes out of sight. Only a float that reports its uses may do so."""
    return "kept" if form == "traced" else "decides"


def worst(uses: Iterable[Use]) -> Use:
    found: set[Use] = set()
    for use in uses:
        if use == "decides":
            return use
        found.add(use)
    if {"kept", "filed"} <= found:
        return "kept_and_filed"
    return max(found, key=get_args(Use).index, default="shown")
