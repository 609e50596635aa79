"""Choose the bytes of shared memory that move to global memory."""

from collections import Counter
from dataclasses import dataclass
from enum import Enum, auto

from shmemdoctor.ptx.accesses import Access
from shmemdoctor.ptx.syntax import UnswappableError

GRAIN = 1024  # swizzled buffers need this alignment, and keep it when they shift by the window's size
_LOOP_WEIGHT = 16


class Side(Enum):
    """Where an access falls, in every thread and at all times."""

    BELOW = auto()
    INSIDE = auto()
    ABOVE = auto()
    UNKNOWN = auto()


_COST = {Side.BELOW: 0, Side.ABOVE: 0, Side.INSIDE: 2, Side.UNKNOWN: 3}


@dataclass(frozen=True)
class Window:
    """The addresses that move. Those above them shift down to close the gap."""

    start: int
    size: int

    def place(self, span: range) -> Side:
        """Where the bytes of a span fall."""
        if span.stop <= self.start:
            return Side.BELOW
        if span.start >= self.start + self.size:
            return Side.ABOVE
        if self.start <= span.start and span.stop <= self.start + self.size:
            return Side.INSIDE
        return Side.UNKNOWN

    def kept(self, shared: int) -> int:
        """How many of `shared` bytes stay in shared memory."""
        return max(self.start, shared - self.size)


def round_up(number: int, unit: int) -> int:
    """The least multiple of `unit` that is not below `number`."""
    return -(-number // unit) * unit


def choose_window(accesses: list[Access], loops: list[range], shared: int, room: int) -> Window:
    """The cheapest window that leaves at most `room` bytes, and avoids all that must stay."""
    weights: Counter[range] = Counter()
    for access in accesses:
        in_loop = any(access.instruction.start in loop for loop in loops)
        weights[_in_grains(access.span)] += _LOOP_WEIGHT if in_loop else 1
    pinned = {_in_grains(access.span) for access in accesses if access.pinned_by}
    allowed = [window for window in _candidates(shared, room) if not any(_COST[window.place(span)] for span in pinned)]
    if not allowed:
        reasons = {access.pinned_by for access in accesses if access.pinned_by}
        # Barriers and maps take a few bytes, and are named only if nothing else is in the way.
        named = " and ".join(sorted(reasons - {"mbarriers", "tensor maps"} or reasons))
        raise UnswappableError(f"its buffers for {named} must stay in shared memory, and leave too little to move")

    def cost(window: Window) -> tuple[int, int]:
        return sum(weight * _COST[window.place(span)] for span, weight in weights.items()), window.size

    return min(allowed, key=cost)


def _in_grains(span: range) -> range:
    """A span widened to whole grains, which has the same place in any window."""
    return range(span.start // GRAIN * GRAIN, round_up(span.stop, GRAIN))


def _candidates(shared: int, room: int) -> list[Window]:
    """Windows that are large enough. One that ends where a buffer is likely to end leaves fewer accesses unknown."""
    top = round_up(shared, GRAIN)
    windows = []
    for start in range(0, room + 1, GRAIN):
        ends = {min(top, round_up(start + shared - room, unit)) for unit in (GRAIN, 4 * GRAIN, 16 * GRAIN)}
        windows += [Window(start, end - start) for end in sorted(ends)]
    return windows
