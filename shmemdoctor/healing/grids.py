"""Sends a launch whose grid is too long on its second or third axis to a binary that is folded for that axis.

The test comes before the launcher, and not after its error, so launch hooks and allocators run once, and any other
"invalid argument" is none of its business. ptx/folding.py explains the fold.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

from shmemdoctor.model.device import GRID_LIMITS, HIP_BLOCKS_ON_OTHER_AXES

Launch = Callable[..., Any]
"""Takes the three sizes of the grid first."""

LONGEST_AXIS = {"cuda": GRID_LIMITS[1], "hip": HIP_BLOCKS_ON_OTHER_AXES}
MOST_BLOCKS = 2**31 - 1  # Triton's launcher counts them in an int. So few have at most one long axis.


def long_axis(grid: Sequence[int], backend: str = "cuda") -> int:
    """Returns the second or third axis if it is too long, and otherwise 0. An empty grid is never launched."""
    too_long = (axis for axis, size in enumerate(grid) if axis and size > LONGEST_AXIS[backend])
    return next(too_long, 0) if all(size > 0 for size in grid) else 0


def kind_of(grid: Sequence[int], backend: str = "cuda") -> tuple[int, bool]:
    """Is shared by the grids that one binary serves, and by those that none does for the same reason."""
    axis = long_axis(grid, backend)
    return axis, bool(axis) and math.prod(grid) > MOST_BLOCKS


class Folds:
    """Holds the folded launches of one kernel."""

    def __init__(self, backend: str, make: Callable[[tuple[int, ...]], Launch | None]) -> None:
        """`make` is given a long grid, and returns the folded binary's launch if there is to be one."""
        self._backend, self._make = backend, make
        self._launches: dict[tuple[int, bool], Launch] = {}

    def around(self, as_written: Launch) -> Launch:
        longest = LONGEST_AXIS[self._backend]

        def launch(x: int, y: int, z: int, *others: Any) -> Any:
            if y > longest or z > longest:
                return self._launch_long(as_written, [int(x), int(y), int(z)], others)
            return as_written(x, y, z, *others)

        # Some libraries reach into the launcher, and Inductor finds its kernel through a bound method.
        if hasattr(as_written, "__self__"):
            vars(launch)["__self__"] = as_written.__self__
        elif hasattr(as_written, "__dict__"):
            launch.__dict__ = vars(as_written)
        return launch

    def _launch_long(self, as_written: Launch, grid: list[int], others: tuple[Any, ...]) -> Any:
        kind = axis, _ = kind_of(grid, self._backend)
        if axis and kind not in self._launches and (made := self._make(tuple(grid))):
            self._launches.setdefault(kind, made)  # another thread's may be running, and must stay loaded
        if kind not in self._launches:
            return as_written(*grid, *others)
        grid[0], grid[axis] = grid[axis], grid[0]
        return self._launches[kind](*grid, *others)
