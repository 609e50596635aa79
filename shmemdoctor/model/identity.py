"""Says which launches are the same one. Every grouping of launches is a view of the one `Identity`."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass
from typing import TypeVar

from shmemdoctor.model.footprint import Setting

T = TypeVar("T")


@dataclass(frozen=True)
class Identity:
    """Holds what tells a launch from others before it is measured. `Launch` describes the fields.

    A view that has a setting is a `repr`, in which 1, 1.0 and True differ, as they do for the compiler.
    """

    kernel: str
    module: str
    definition: str | None
    site: str
    dtypes: tuple[str, ...]
    signature: str
    constants: Setting
    settings: tuple[Setting, ...]

    @property
    def source(self) -> tuple[str, str | None]:
        """Is shared by the launches of one kernel as written. A patch serves all of them or none."""
        return self.kernel, self.definition

    @property
    def line(self) -> tuple[str, str]:
        """Is shared by the launches that one line makes of one kernel. A report tells of them together."""
        return self.kernel, self.site

    @property
    def family(self) -> str:
        """Is shared by launches that differ only in their sizes. The source holds one setting for them all."""
        return repr((*self.line, self.dtypes, self.constants, self.settings))

    @property
    def outline(self) -> str:
        """Is shared by launches that compile alike. It finds a launch again when the program is started again."""
        return repr((*self.line, self.signature, self.constants, self.settings))

    @property
    def lineage(self) -> tuple[str, str, str]:
        """Outlasts a move of the project, and edits of its lines and tiles. Baselines store it, so it never changes."""
        return self.kernel, self.module, " ".join(self.dtypes)

    @property
    def specialization(self) -> tuple[str, Setting, str]:
        """Outlasts edits of lines and configs. Code hosts store SARIF's digest of it, so it never changes."""
        return self.kernel, self.constants, self.signature


def grouped(items: Iterable[T], key: Callable[[T], Hashable]) -> list[list[T]]:
    """Returns the items that share a key, in the order in which each key is first seen."""
    groups: dict[Hashable, list[T]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return list(groups.values())


def with_repeats(items: Iterable[T], key: Callable[[T], Hashable]) -> Iterator[tuple[T, int]]:
    """Yields each item with the number of earlier ones that share its key."""
    seen: Counter[Hashable] = Counter()
    for item in items:
        own = key(item)
        yield item, seen[own]
        seen[own] += 1
