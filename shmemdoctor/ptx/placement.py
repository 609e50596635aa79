"""Chooses the buffers that stay in shared memory, packs them, and orders the bytes of the others for the caches.

These choices rest on estimates, and decide only the speed. A result needs no more than that clashing buffers lie apart.
"""

import functools
from collections import defaultdict
from collections.abc import Callable
from operator import or_
from typing import NamedTuple

from shmemdoctor.ptx.accesses import LOOP_TURNS, ROW_BYTES, round_up
from shmemdoctor.ptx.buffers import Buffer, Use, first_byte
from shmemdoctor.ptx.threads import WARP

_LINE = 128  # of the caches. A buffer that shifts by whole lines also keeps its banks in shared memory.
_SECTOR = 32  # the least that L2 writes
_MOST_PACKINGS = 64  # each may look at every pair of buffers
# What global memory costs, in cycles of a multiprocessor.
_PHASE_CYCLES = 100
_LOADED_BYTE_CYCLES = 0.04
_STORED_BYTE_CYCLES = 0.06
_WARP_ACCESS_CYCLES = 8  # with few registers to spare, a warp waits for each one

Starts = dict[Buffer, int]
Turns = Callable[[Use], int]  # how often a use is taken to run


class Placement(NamedTuple):
    """Where the first line of each buffer lies: in shared memory, or in the block's slot."""

    kept: Starts
    moved: Starts
    rows: dict[Buffer, dict[int, int]]  # of a moved buffer: each 16 bytes, by their old number, to their new address


def lines_of(buffer: Buffer) -> range:
    """A buffer's bytes, widened to whole lines."""
    return range(buffer.extent.start // _LINE * _LINE, round_up(buffer.extent.stop, _LINE))


def end_of(starts: Starts) -> int:
    return max((start + len(lines_of(buffer)) for buffer, start in starts.items()), default=0)


def place(buffers: list[Buffer], loops: list[range], room: int) -> Placement:
    """Keep the buffers that would cost the most in global memory, as far as they fit in `room`."""

    def turns(use: Use) -> int:
        depth = len({loop.start for loop in loops if use.access.instruction.start in loop})
        return int(LOOP_TURNS**depth)

    costs = {buffer: _cost_of_moving(buffer, turns) for buffer in buffers}
    # By the cost of a byte alone, a few bytes could push out a large buffer that fills the room exactly.
    by_byte = sorted(buffers, key=lambda buffer: costs[buffer] / len(lines_of(buffer)), reverse=True)
    by_cost = sorted(buffers, key=costs.__getitem__, reverse=True)
    kept = max(_filled(by_byte, room), _filled(by_cost, room), key=lambda starts: sum(map(costs.__getitem__, starts)))
    moved = _packed([buffer for buffer in buffers if buffer not in kept])
    return Placement(kept, moved, {buffer: _rows_of(buffer, start, turns) for buffer, start in moved.items()})


def _filled(buffers: list[Buffer], room: int) -> Starts:
    """Each buffer in turn, if it still fits."""
    kept: Starts = {}
    packings = 0
    for buffer in buffers:
        start = _lowest_start(buffer, kept)
        if start + len(lines_of(buffer)) <= room:
            kept[buffer] = start
        elif packings < _MOST_PACKINGS:
            packings += 1
            packed_anew = _packed([*kept, buffer])
            if end_of(packed_anew) <= room:
                kept = packed_anew
    return kept


def _packed(buffers: list[Buffer]) -> Starts:
    """Those with the most clashes go first, so that the long-lived ones leave no gaps between them."""
    starts: Starts = {}
    for buffer in sorted(buffers, key=lambda one: (-len(one.clashes), -len(one.extent))):
        starts[buffer] = _lowest_start(buffer, starts)
    return starts


def _lowest_start(buffer: Buffer, starts: Starts) -> int:
    lowest, size = 0, len(lines_of(buffer))
    for start, length in sorted((starts[other], len(lines_of(other))) for other in buffer.clashes & starts.keys()):
        if lowest + size <= start:
            break
        lowest = max(lowest, start + length)
    return lowest


def _cost_of_moving(buffer: Buffer, turns: Turns) -> float:
    """In each phase, a buffer's bytes pass once to or from L2, and each warp makes its accesses."""
    phases = defaultdict(list)
    for use in buffer.uses:
        phases[use.phase, use.stores, turns(use)].append(use)
    total = 0.0
    for (_, stores, times), uses in phases.items():
        size = functools.reduce(or_, (use.touched for use in uses)).bit_count()
        accesses = sum(len(use.addresses) // WARP * (use.matrices or 1) for use in uses)
        through_l2 = size * (_STORED_BYTE_CYCLES if stores else _LOADED_BYTE_CYCLES)
        total += times * (_PHASE_CYCLES + through_l2 + accesses * _WARP_ACCESS_CYCLES)
    return total


def _rows_of(buffer: Buffer, start: int, turns: Turns) -> dict[int, int]:
    """Lay a buffer out as each warp reads it in its busiest phase, which gives a matrix one line instead of eight.

    If it is written as often as it is read, its sectors stay whole, and a matrix takes two lines.
    """
    busiest = max(buffer.uses, key=lambda use: (turns(use), not use.stores))
    loads = [use for use in buffer.uses if use.phase == busiest.phase and not use.stores]
    loads.sort(key=lambda use: first_byte(use.touched))
    wanted = [
        (address + use.access.offset) // ROW_BYTES
        for warp in range(0, len(busiest.addresses), WARP)
        for use in loads
        for address in dict.fromkeys(use.addresses[warp : warp + WARP])
        if address is not None
    ]
    lines = lines_of(buffer)
    is_written_often = any(use.stores and turns(use) == turns(busiest) for use in buffer.uses)
    together = _SECTOR // ROW_BYTES if is_written_often else 1
    runs = defaultdict(list)
    for row in dict.fromkeys([*wanted, *range(lines.start // ROW_BYTES, lines.stop // ROW_BYTES)]):
        runs[row // together].append(row)
    rows = [row for run in runs.values() for row in run]
    return {row: start + number * ROW_BYTES for number, row in enumerate(rows)}
