"""Reads loads, stores and atomics, through pointers, block pointers and tensor descriptors."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from shmemdoctor.languages.triton.structure import arithmetic
from shmemdoctor.languages.triton.structure.algebra import ONE, ZERO, Poly
from shmemdoctor.languages.triton.structure.reading import Reading, Value, Write


class Block(NamedTuple):
    """Stands for a block pointer, or for a tensor descriptor, whose offsets are given at each access."""

    base: Any
    shape: Sequence[Any]
    strides: Sequence[Any]
    offsets: Sequence[Any]
    block_shape: Sequence[Any]


def advanced(reading: Reading, block: Block, offsets: Sequence[Any]) -> Block:
    pairs = zip(block.offsets, offsets, strict=True)
    return block._replace(offsets=tuple(arithmetic.add(reading, *map(reading.lift, pair)) for pair in pairs))


def load(reading: Reading, pointer: Any, mask: Any, other: Any, checked: Sequence[int]) -> Value:
    address, inside = _addressed(reading, pointer, mask, checked)
    return reading.computed("load", address, inside, 0 if other is None else other)


def write(reading: Reading, operation: str, pointer: Any, value: Any, mask: Any, checked: Sequence[int]) -> Value:
    address, inside = _addressed(reading, pointer, mask, checked)
    address, settled = reading.settled(address), reading.settled(value)
    result = reading.computed(operation, address, inside)
    if not reading.computed(operation, result, settled).indexes <= address.indexes and operation == "store":
        reading.object_to("decides which of several values is stored last")
    limits = inside.poly.atom.limits if inside.poly.atom else frozenset()
    reading.keep(reading.writes, Write(operation, result, settled, limits, tuple(reading.counters), reading.place))
    return result


def _addressed(reading: Reading, pointer: Any, mask: Any, checked: Sequence[int]) -> tuple[Value, Value]:
    """Returns the addresses, and the mask that says which of them are used."""
    if not isinstance(pointer, Block):
        return reading.lift(pointer), reading.settled(1 if mask is None else mask)
    address, inside, rank = reading.lift(pointer.base), Value(ONE), len(pointer.block_shape)
    for number, size in enumerate(pointer.block_shape):
        lanes = arithmetic.arange(reading, Value(ZERO), reading.lift(size))
        lanes = arithmetic.rearranged(lanes, [0 if other == number else None for other in range(rank)])
        at = arithmetic.add(reading, lanes, reading.lift(pointer.offsets[number]))
        stride: Poly = reading.lift(pointer.strides[number]).poly
        address = arithmetic.add(reading, address, Value(at.poly * stride, at.axes))
        if number in checked:
            below = arithmetic.compare(reading, "lt", at, reading.lift(pointer.shape[number]))
            inside = arithmetic.both(reading, inside, below)
    return address, inside
