"""Reads a size that is given in bytes or as a share."""

import math
import re
from dataclasses import dataclass

from shmemdoctor.errors import UsageError

_FORM = re.compile(r"\s*(\d{1,12}(?:\.\d+)?)\s*(%|b|kib|)\s*", re.IGNORECASE | re.ASCII)


@dataclass(frozen=True)
class Amount:
    number: float
    is_percent: bool = False

    @classmethod
    def parse(cls, value: object, name: str) -> "Amount":
        found = _FORM.fullmatch(str(value))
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
