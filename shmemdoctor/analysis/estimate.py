"""Estimates the cycles that a launch takes.

A multiprocessor has four units that programs share: tensor cores, shared memory, the path to global memory, and
plain arithmetic. A program that is alone also waits, for its loads and for its warps. Programs that are resident
together fill each other's waits, until one of the units is busy all the time.
"""

import functools
import math
import operator
import statistics
from dataclasses import dataclass, replace
from typing import NamedTuple

from shmemdoctor.analysis.verdicts import blocks_per_sm
from shmemdoctor.model import Device, Footprint

_SHARED_BYTES_PER_CYCLE = 128  # 32 banks of 4 bytes
_FETCHED_BYTES_PER_CYCLE = 64  # between the L2 cache and one multiprocessor
_SCHEDULERS = 4
_GROUP_ROWS, _GROUP_WARPS = 64, 4  # of one warpgroup instruction
_MOST_REGISTERS = 255

# These were fitted to timed kernels: see docs/speed.md.
_LOAD_CYCLES, _START_CYCLES, _TRIP_CYCLES, _PRODUCT_CYCLES, _REDUCTION_CYCLES = 1000, 1800, 30, 50, 80
_SPILL_CYCLES = 0.5  # for each byte of a thread's stack, in each warp and trip
_SPILLED_BYTES = 20  # of stack, for each register that is lacking
_OTHER_REGISTERS = 50  # for addresses, masks and counters
_WITHOUT_GROUPS = 2  # times as long, where a GPU with warpgroup instructions cannot use them
_SINGLE_BUFFER = 1.3  # times as long, where a load can only start once the product before it is done
_SHARPNESS = 2.4  # how nearly the busiest unit alone decides the time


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


class Estimate(NamedTuple):
    cycles: float
    at_full_load: float
    """The launch would cost this much if there were always more programs to start."""


class _Load(NamedTuple):
    """Says for how many cycles one pass through a stretch keeps each unit busy, and how long it takes alone."""

    tensor: float
    shared: float
    fetch: float
    vector: float
    alone: float


def estimate(work: Work, footprint: Footprint, stages: int, device: Device) -> Estimate:
    warps = (footprint.threads or 0) / device.warp_size
    is_pipelined = (footprint.shared or 0) >= (stages - 1.5) * work.staged_each_trip  # the compiler may have declined
    loads = [_load(one, footprint, warps, (stages - 1) * is_pipelined, device) for one in work.stretches]

    def alone(runs: tuple[float, ...]) -> float:
        # A pipeline starts empty, so its first trip waits for its loads.
        filling = sum(min(1, count) for count, one in zip(runs, work.stretches, strict=True) if one.is_innermost_loop)
        waits = _START_CYCLES + _LOAD_CYCLES * filling * (stages > 1 and is_pipelined)
        return waits + sum(count * load.alone for count, load in zip(runs, loads, strict=True))

    *busy, _ = (sum(map(math.prod, zip(work.mean_runs, unit, strict=True))) for unit in zip(*loads, strict=True))
    usual, room = alone(work.mean_runs), _resident(footprint, device)
    each = math.ceil(work.programs / device.multiprocessors)
    cycles = max(each * _busiest(*busy, usual / min(room, each)), alone(work.longest_runs))
    moved = min(work.data, busy[2] * _FETCHED_BYTES_PER_CYCLE * work.programs)
    from_memory = moved / device.multiprocessors / device.memory_bytes_per_cycle
    return Estimate(_busiest(cycles, from_memory), work.programs * _busiest(*busy, usual / room))


def with_guessed_registers(work: Work, footprint: Footprint, stages: int, device: Device) -> Footprint:
    """Stands in for a binary, which takes seconds to compile."""
    threads = footprint.threads or 1
    in_tensor_memory = (footprint.tensor_memory or 0) * 128 * 4
    need = max(0, work.held - in_tensor_memory) / 4 / threads + _OTHER_REGISTERS
    if stages == 1:  # then loads pass through registers, about half of them at once
        need += work.staged_each_trip / 2 / 4 / threads
    # Without tensor cores, a thread holds whole rows and columns of both operands.
    plain = (one for part in work.stretches for one in part.products if not _on_tensor_cores(one, footprint, device))
    need += max((one.depth * math.sqrt(one.rows * one.columns / threads) for one in plain), default=0)
    spills = _SPILLED_BYTES * max(0, need - _MOST_REGISTERS)
    return replace(footprint, registers=min(_MOST_REGISTERS, int(need)), spills=int(spills))


def guessed_pipeline(work: Work, stages: int, warps: int, device: Device) -> float:
    """Returns the bytes in which the compiler usually keeps a loop's tiles. The guess is low rather than high."""
    products = [one for part in work.stretches if part.is_innermost_loop for one in part.products]
    if stages == 1:  # then each product's operands take the place of the last one's
        return work.staged_each_trip / max(1, len(products))
    are_whole_groups = all(one.rows >= _GROUP_ROWS and one.passes for one in products)
    starts_computed = bool(products) and products[0].is_computed
    is_direct = are_whole_groups and not starts_computed and _has_groups(device) and warps >= _GROUP_WARPS
    return work.staged_each_trip * (stages if is_direct else stages - 1)


def _load(stretch: Stretch, footprint: Footprint, warps: float, ahead: int, device: Device) -> _Load:
    tensor, operands = 0.0, stretch.staged
    for product in stretch.products:
        cycles, read = _product(product, product is not stretch.products[-1], footprint, warps, device)
        tensor, operands = tensor + cycles, operands + read
    if ahead and stretch.products and stretch.products[0].is_computed:
        operands += 2 * stretch.staged  # what was fetched ahead is read to be worked on, and written back
    shared = operands / _SHARED_BYTES_PER_CYCLE
    fetch = (stretch.loaded + stretch.stored) / _FETCHED_BYTES_PER_CYCLE
    vector = stretch.operations / (device.vector_flops / 2)
    vector += (footprint.spills or 0) * warps * _SPILL_CYCLES * bool(stretch.products or stretch.is_innermost_loop)
    idle = _SCHEDULERS / warps  # few warps leave schedulers idle, and many hide each other's arithmetic
    compute = max(tensor, shared) * max(1, idle) + vector * math.sqrt(idle)
    compute += _TRIP_CYCLES + _PRODUCT_CYCLES * len(stretch.products) + _REDUCTION_CYCLES * stretch.reductions
    wait = _LOAD_CYCLES * bool(stretch.loaded) + fetch
    if not (stretch.is_innermost_loop and stretch.staged and ahead):
        return _Load(tensor, shared, fetch, vector, compute + wait)
    exposed = wait / ahead + compute * (_SINGLE_BUFFER - 1) * (ahead == 1)
    return _Load(tensor, shared, fetch, vector, max(compute, fetch, exposed))


def _product(
    product: Product, feeds_another: bool, footprint: Footprint, warps: float, device: Device
) -> tuple[float, float]:
    """Returns its cycles, and the bytes of its operands that the warps read from shared memory."""
    rows, columns, depth, width, passes, is_computed = product
    flops, read_by_warps = 2 * rows * columns * depth, 2 * math.sqrt(rows * columns * warps) * depth * width
    if not _on_tensor_cores(product, footprint, device):
        return flops / device.vector_flops, read_by_warps
    cycles = flops * passes * max(1, width) / 2 / device.tensor_flops
    if not _has_groups(device):
        return cycles, read_by_warps
    if rows < _GROUP_ROWS or warps < _GROUP_WARPS:
        return cycles * _WITHOUT_GROUPS, read_by_warps
    # Groups that have no rows of their own share out the columns, or in a chain of products repeat the others' work.
    spare = max(1, warps / _GROUP_WARPS * _GROUP_ROWS / rows)
    repeats = spare if feeds_another else 1
    read = rows / _GROUP_ROWS * (columns * repeats + _GROUP_ROWS * spare * (not is_computed)) * depth * width
    return cycles * repeats, read


def _on_tensor_cores(product: Product, footprint: Footprint, device: Device) -> bool:
    return bool(product.passes and device.tensor_flops) and footprint.uses_tensor_cores is not False


def _has_groups(device: Device) -> bool:
    return device.arch == "sm_90" or bool(device.tensor_memory_columns)


def _resident(footprint: Footprint, device: Device) -> int:
    room = blocks_per_sm(footprint, device)
    if room is None:  # on AMD, where a unit has as many registers for each lane and twice the lanes
        by_registers = 2048 * device.warp_size // ((footprint.registers or 1) * (footprint.threads or 1))
        room = min(by_registers, device.shared_memory // max(footprint.shared or 0, 1))
    if footprint.tensor_memory:
        room = min(room, device.tensor_memory_columns // footprint.tensor_memory)
    return max(1, room)


def _busiest(*cycles: float) -> float:
    """Returns a little more than the largest, since units never overlap perfectly."""
    return float(sum(one**_SHARPNESS for one in cycles) ** (1 / _SHARPNESS))
