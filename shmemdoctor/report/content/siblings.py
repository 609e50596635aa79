"""Tells apart the launches that one line makes in one run."""

from collections.abc import Sequence

from shmemdoctor.model import Launch, Run
from shmemdoctor.report import words


class Siblings:
    def __init__(self, run: Run, kernel: str, site: str) -> None:
        same_kernel = [one for one in run.launches if one.kernel == kernel]
        self.launches = [one for one in same_kernel if one.site == site]
        self._rows = {id(one): number for number, one in enumerate(same_kernel, 1)}
        self._numbers = {words.as_shown(one): number for number, one in reversed(list(enumerate(self.launches)))}
        self._constants = _varying([list(one.constants.items()) for one in self.launches])
        self._dtypes = _varying([one.dtypes for one in self.launches])

    def number_of(self, launch: Launch) -> int:
        """Counts the launches of the line that come before it."""
        return self._numbers[words.as_shown(launch)]

    def traits_of(self, launch: Launch) -> str:
        """Returns the constants and types that not all of them have."""
        own = {name: value for name, value in launch.constants.items() if repr((name, value)) in self._constants}
        return " ".join([words.setting_text(own), *(one for one in launch.dtypes if repr(one) in self._dtypes)]).strip()

    def row_of(self, launch: Launch) -> str:
        """Returns its number in the table of kernels."""
        return f"#{self._rows[id(self.launches[self.number_of(launch)])]}"


def _varying(groups: Sequence[Sequence[object]]) -> set[str]:
    sets = [set(map(repr, group)) for group in groups]
    return set.union(*sets) - set.intersection(*sets) if sets else set()
