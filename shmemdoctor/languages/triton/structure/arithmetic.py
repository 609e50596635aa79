"""Gives Python's operators, and the shapes of tensors, their meaning on symbolic values."""

import functools
from collections.abc import Sequence
from typing import Any

from shmemdoctor.languages.triton.structure.algebra import LANES, ONE, TILE, TILE_SIZE, ZERO, Atom, Partial, Poly
from shmemdoctor.languages.triton.structure.reading import Axis, Comparison, NotUnderstoodError, Reading, Value

_MOST_TERMS = 64


def add(reading: Reading, left: Value, right: Value) -> Value:
    total = left.poly + right.poly
    for atom in (atom for atom in total.atoms if atom.kind == "floordiv"):
        whole, divisor = atom.operands
        remainder = whole - Poly.of(atom) * divisor
        if total == remainder:  # x - x // n * n
            total = reading.named("mod", None, whole, divisor)
    return Value(total, reading.broadcast(left.axes, right.axes))


def multiply(reading: Reading, left: Value, right: Value) -> Value:
    has_lanes = [any(atom.kind == "lane" for atom in value.poly.atoms) for value in (left, right)]
    if all(has_lanes) or len(left.poly.terms) * len(right.poly.terms) > _MOST_TERMS:
        return reading.computed("multiply", left, right)
    for gate, other in ((left.poly.atom, right), (right.poly.atom, left)):
        if gate and gate.kind == "either" and gate.operands == (ONE, ZERO) and _is_plain_scalar(left, right):
            return Value(reading.named("either", gate.name, other.poly, ZERO))
    for tile, other in ((left, right), (right, left)):
        varying = other.poly - Poly.of(other.poly.offset)
        is_index = not other.axes and any(atom.sources for atom in varying.atoms)
        if list(tile.poly.terms) == [(TILE,)] and is_index and varying.atom is None:
            # An index that is a sum is kept whole, so that it can still be told from what is added to it.
            return Value(tile.poly * reading.named("group", None, other.poly), tile.axes)
    return Value(left.poly * right.poly, reading.broadcast(left.axes, right.axes))


def divide(reading: Reading, kind: str, left: Value, right: Value) -> Value:
    """`kind` is floordiv, cdiv or mod."""
    if not _is_plain_scalar(left, right):
        return reading.computed(kind, left, right)
    whole, divisor = left.poly, right.poly
    if kind == "floordiv" and divisor.atoms == (TILE,) and whole.coefficient(TILE).offset and whole.offset < 0:
        kind, whole = "cdiv", whole - divisor + ONE  # (x + TILE - 1) // TILE
    was_exact, is_exact = (whole.is_multiple(divisor, tile) for tile in (reading.old, reading.new))
    if was_exact and is_exact and (quotient := whole.divided_by(divisor)) is not None:
        return Value(Poly.of(0) if kind == "mod" else quotient)
    if was_exact and not is_exact and kind != "cdiv":
        reading.object_to(f"must stay a multiple of {divisor.at(reading.new).offset}", "value")
    return Value(reading.named(kind, None, whole, divisor))


def choose(reading: Reading, kind: str, left: Value, right: Value) -> Value:
    """`kind` is min or max."""
    if _is_plain_scalar(left, right):
        if not (lead := left.poly - right.poly).atoms:
            return left if (lead.offset > 0) == (kind == "max") else right
        return Value(reading.named(kind, None, left.poly, right.poly))
    found = left.poly.partials | right.poly.partials
    merged = {one.over for one in found if one.how == "running"}
    hows = {kind: kind, "running": "running", "lanes": "lanes"}
    kept = (one for one in found if not (one.how == kind and one.over in merged))
    partials = frozenset(Partial(one.over, hows.get(one.how, "other")) for one in kept)
    return reading.computed(kind, left, right, partials=partials)


def either(reading: Reading, condition: Value, left: Value, right: Value) -> Value:
    """Returns the value of `left if condition else right`."""
    if _is_plain_scalar(left, right, condition):
        return left if left == right else Value(reading.named("either", condition.poly, left.poly, right.poly))
    shared = Poly({term: weight for term, weight in left.poly.terms.items() if right.poly.terms.get(term) == weight})
    if not any(atom.kind == "lane" for atom in (left.poly - right.poly).atoms):
        rests = (Value(value.poly - shared, value.axes) for value in (left, right))
        return add(reading, Value(shared), reading.computed("where", condition, *rests))
    return reading.computed("where", condition, left, right)


def compare(reading: Reading, name: str, left: Value, right: Value) -> Value:
    if name in ("gt", "ge"):
        name, left, right = name.replace("g", "l"), right, left
    difference = add(reading, left, Value(-right.poly, right.axes))
    if _is_plain_scalar(difference):  # it may be about the tile's edge, which is judged when all indexes are known
        reading.keep(reading.comparisons, Comparison(difference.poly, True, reading.place))
        return Value(Poly.of(Atom("data", name, (difference.poly,))))
    settled = reading.settled(_without_loop_end(reading, difference))
    reading.keep(reading.comparisons, Comparison(settled.poly, False, reading.place))
    bounds = ((index, reading.position(index) - settled.poly) for index in settled.indexes if name == "lt")
    return reading.computed(name, settled, limits=frozenset(bounds))


def _without_loop_end(reading: Reading, difference: Value) -> Value:
    """A mask may repeat the end of the loop that it is in. That end is judged with the loop."""
    for end in (loop.end for loop in reading.loops if loop.counter in reading.counters and TILE in loop.end.leaves):
        if all(difference.poly.terms.get(term) == -weight for term, weight in end.terms.items()):
            return Value(difference.poly + end - reading.named("data", "end", end), difference.axes)
    return difference


def both(reading: Reading, left: Value, right: Value) -> Value:
    limits = (atom.limits for value in (left, right) if (atom := value.poly.atom))
    return reading.computed("and", left, right, limits=frozenset().union(*limits))


def arange(reading: Reading, start: Value, end: Value) -> Value:
    axis = axis_of(Value(end.poly - start.poly))
    lanes = Poly.of(LANES[0]) if axis.is_tile else Poly.of(Atom("data", "arange"))
    return Value(start.poly + lanes, (axis,))


def axis_of(size: Value) -> Axis:
    if TILE in size.poly.leaves and list(size.poly.terms) != [(TILE,)]:
        raise NotUnderstoodError("a size that is no plain multiple of the tile")
    return Axis(size.poly)


def rearranged(value: Value, order: Sequence[int | None]) -> Value:
    """Returns the value with these of its axes, in this order. None stands for a new axis."""
    moves = {
        LANES[len(value.axes) - 1 - old]: LANES[back] for back, old in enumerate(reversed(order)) if old is not None
    }
    poly = value.poly.replaced(lambda atom: Poly.of(moves[atom]) if atom in moves else None)
    return Value(poly, tuple(Axis() if old is None else value.axes[old] for old in order))


def reduced(reading: Reading, how: str, value: Value, axis: int | None, keep_dims: bool = False) -> Value:
    value = reading.settled(value)
    gone = range(len(value.axes)) if axis is None else [axis % len(value.axes)]
    partials = {
        one if one.how in (how, "running", "lanes") else Partial(one.over, "other") for one in value.poly.partials
    }
    for index in (value.axes[number].index for number in gone if value.axes[number].is_tile):
        if index is None:
            reading.object_to("decides how many equal values are reduced")
        elif Partial(index, "lanes") in partials:
            partials.remove(Partial(index, "lanes"))
            if how != "sum" or value.poly.atom is None or value.poly.atom.name != "sum":
                reading.doubt("a result for each lane is reduced after the loop")
        else:
            partials.add(Partial(index, how))
    axes = [
        Axis() if number in gone else one for number, one in enumerate(value.axes) if keep_dims or number not in gone
    ]
    return Value(Poly.of(Atom("data", how, (value.poly,), frozenset(partials))), tuple(axes))


def dot(reading: Reading, left: Value, right: Value) -> Value:
    *batch, rows, inner = range(len(left.axes))
    spread = rearranged(reading.settled(left), [*batch, rows, inner, None])
    product = reading.computed("multiply", spread, rearranged(reading.settled(right), [*batch, None, rows, inner]))
    return reduced(reading, "sum", product, -2)


def picked(reading: Reading, value: Value, axis: int | None, keep_dims: bool = False) -> Value:
    """Returns an argmin or an argmax. Within a tile that is a lane: a position less the tile's start."""
    value = reading.settled(value)
    result, along = reduced(reading, "other", value, axis, keep_dims), value.axes[axis or 0]
    if axis is None and len(value.axes) > 1:
        require_untiled(value, "an argmin or argmax over several axes")
    return Value(result.poly - TILE_SIZE * Poly.of(along.index), result.axes) if along.index else result


def merged(reading: Reading, condition: Value, one: Any, other: Any) -> Any:
    """Returns what a variable holds after a branch that only the running kernel decides."""
    if one is other:
        return one
    if isinstance(one, (tuple, list)) and isinstance(other, (tuple, list)) and len(one) == len(other):
        items = list(map(functools.partial(merged, reading, condition), one, other))
        return type(one)(*items) if hasattr(one, "_fields") else tuple(items)
    if not isinstance(one, Value) and not isinstance(other, Value) and one == other:
        return one
    return either(reading, condition, reading.lift(one), reading.lift(other))


def require_untiled(value: Value, what: str) -> None:
    if any(axis.is_tile for axis in value.axes):
        raise NotUnderstoodError(what)


def _is_plain_scalar(*values: Value) -> bool:
    return not any(value.axes or value.poly.partials for value in values)
