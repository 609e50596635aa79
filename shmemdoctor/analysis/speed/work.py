"""Describes what a launch does, in the terms in which its speed is estimated."""

import functools
import operator
import statistics
from dataclasses import dataclass
from typing import NamedTuple


class UnmodelledError(Exception):
    """The work of a launch is not known, for the reason in the message."""


class Product(NamedTuple):
    """Describes a matrix product of `rows` by `depth` with `depth` by `columns`."""

    rows: int
    columns: int
    depth: int
    width: float
    """An element of an operand has this many bytes."""
    passes: int
    """Tensor cores go over it this many times. It is 0 for a precision that they do not have."""
    is_computed: bool = False
    """Says whether its left operand is worked out in registers, instead of loaded as it is."""


@dataclass(frozen=True)
class Stretch:
    """Describes code that runs as a whole: a loop's body, a branch, or what lies outside them."""

    loaded: float = 0
    """This is counted in bytes, and in whole cache lines."""
    stored: float = 0
    staged: float = 0
    """The loaded tiles that feed a product have this many bytes. A pipeline fetches them ahead."""
    products: tuple[Product, ...] = ()
    operations: float = 0
    """This counts arithmetic on single elements, where a slow function counts as several."""
    reductions: int = 0
    is_innermost_loop: bool = False


@dataclass(frozen=True)
class Work:
    programs: int
    stretches: tuple[Stretch, ...]
    runs: tuple[tuple[float, ...], ...]
    """Each row is for one of a sample of the programs, and says how often it runs each stretch."""
    held: float
    """At most this many bytes of a program's values are in registers at once."""
    data: float
    """The launch's tensors have this many bytes."""
    loads_own_stores: bool
    """Says whether a loop that could be pipelined may load what it has stored."""

    @functools.cached_property
    def staged_each_trip(self) -> float:
        return max((one.staged for one in self.stretches if one.is_innermost_loop), default=0)

    @functools.cached_property
    def mean_runs(self) -> tuple[float, ...]:
        return tuple(map(statistics.fmean, zip(*self.runs, strict=True)))

    @functools.cached_property
    def flops(self) -> float:
        """This includes what is spent on the part of a tile that lies beyond the data."""
        each = (sum(2 * one.rows * one.columns * one.depth for one in part.products) for part in self.stretches)
        return self.programs * float(sum(map(operator.mul, self.mean_runs, each)))

    @functools.cached_property
    def longest_runs(self) -> tuple[float, ...]:
        sizes = [one.loaded + one.stored for one in self.stretches]
        return max(self.runs, key=lambda row: sum(map(operator.mul, row, sizes)))
