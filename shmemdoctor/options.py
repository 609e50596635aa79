"""Holds the one record of options. The API builds it, and it travels whole to the probe, as `context.options`."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import cast

from shmemdoctor.errors import UsageError, suggestion
from shmemdoctor.flags import DEFAULT_TIMEOUT, PREFERENCES
from shmemdoctor.model import Choice, Veto
from shmemdoctor.system import debug

Names = str | Sequence[str]
_AMOUNT = re.compile(r"\s*(\d{1,12}(?:\.\d+)?)\s*(%|b|kib|)\s*", re.IGNORECASE | re.ASCII)


@dataclass(frozen=True)
class Amount:
    """A size, in bytes or as a share of a whole."""

    number: float
    is_percent: bool = False

    @classmethod
    def parse(cls, value: object, name: str) -> "Amount":
        found = _AMOUNT.fullmatch(str(value))
        # 0.1 may mean a tenth, and would be read as one byte.
        if not found or (found[2].lower() in ("", "b") and "." in found[1]):
            raise UsageError(
                f"{name} must be whole bytes, KiB or a percentage, such as 4096, 4KiB or 10%, not {value!r}"
            )
        return cls(float(found[1]) * (1024 if found[2].lower() == "kib" else 1), found[2] == "%")

    def of(self, whole: int) -> int:
        return math.ceil(whole * self.number / 100 if self.is_percent else self.number)

    def __str__(self) -> str:
        return f"{self.number:g}%" if self.is_percent else f"{self.of(0)} B"


@dataclass(frozen=True, kw_only=True)
class Options:
    # Each of these is a flag, which its row of `FLAGS` describes.
    devices: tuple[str, ...] = ()
    triton: tuple[str, ...] = ()
    tune: tuple[str, ...] = ()
    quick: bool = False
    fail_fast: bool = False
    confirm: bool = False
    execute: bool = False
    fixes: Path | None = None
    write_fixes: Path | None = None
    retile: bool = False
    write_patch: Path | None = None
    prefer: Choice | None = None
    ignore: tuple[str, ...] = ()
    headroom: Amount = Amount(0)
    baseline: Path | None = None
    write_baseline: Path | None = None
    max_growth: Amount = Amount(10, is_percent=True)
    verbose: bool = False
    """Launches that fit get a memory map too."""
    jobs: int | None = None
    timeout: float = DEFAULT_TIMEOUT
    until_quiet: float | None = None
    gpus: int | None = None
    allow_write: tuple[str, ...] = ()
    """Their links were followed before any program ran, so a program cannot point them elsewhere."""
    allow_network: bool = False
    sandbox: bool = True

    # The fixes files say these.
    healed: tuple[str, ...] = ()
    """A launch of one of these kernels fits if it has a heal."""
    always_healed: tuple[str, ...] = ()
    """These kernels are healed even where the program catches the error."""
    vetoes: tuple[Veto, ...] = ()

    # The tool chooses these.
    only_captures: bool = False
    """Launches are found, and not measured."""
    finds_fastest: bool = True
    finds_heal: bool = True
    edits_healed: bool = True
    """Edits are sought even for a launch that has a heal."""
    paths: tuple[str, ...] = ()
    """These folders are put first on the probe's path."""

    @property
    def is_exhaustive(self) -> bool:
        return not (self.quick or self.only_captures)

    @property
    def retiles(self) -> bool:
        """Tells whether the user has asked for edits in place of heals. Naming a tile to tune does so too."""
        return self.retile or bool(self.tune)

    def with_paths(self, paths: tuple[str, ...]) -> "Options":
        return replace(self, paths=(*paths, *self.paths))


def choice_named(name: object, prefix: str = "--") -> Choice | None:
    if name is not None and name not in PREFERENCES:
        raise UsageError(f"{prefix}prefer takes fastest, closest or smallest, not {name!r}")
    return cast(Choice | None, name)


def names_in(names: Names) -> tuple[str, ...]:
    listed = [names] if isinstance(names, str) else names
    return tuple(name.strip() for group in listed for name in group.split(",") if name.strip())


def require_known_channels() -> None:
    """Refuses a `SHMEMDOCTOR_DEBUG` that would silently log nothing."""
    for name in debug.channels():
        if name not in debug.CHANNELS:
            hint = suggestion(name, debug.CHANNELS)
            raise UsageError(f"{debug.SWITCH} takes 1, or some of {','.join(debug.CHANNELS)}, not {name!r}{hint}")
