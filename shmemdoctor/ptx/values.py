"""What is known of an integer: an interval and some of its bits. Each operation covers every concrete result."""

from typing import NamedTuple


class Value(NamedTuple):
    """A set of integers of `width` bits."""

    width: int
    low: int  # the bounds are inclusive, and read the integer as signed
    high: int
    ones: int  # bits that are surely set
    maybe: int  # bits that may be set

    def bounds(self, signed: bool) -> tuple[int, int]:
        """The least and the greatest member, read as signed or as unsigned."""
        if signed or self.low >= 0:
            return self.low, self.high
        if self.high < 0:
            return self.low + (1 << self.width), self.high + (1 << self.width)
        return self.ones, self.maybe

    @property
    def exact(self) -> int | None:
        """The only member, read as unsigned, or None if there are several."""
        return self.ones if self.ones == self.maybe else None


def between(width: int, low: int, high: int, ones: int = 0, maybe: int = -1) -> Value:
    """The integers from `low` to `high` that have the given bits, wrapped around to `width` bits."""
    sign = 1 << width - 1
    mask = 2 * sign - 1
    turns = (low + sign) >> width << width
    low, high = low - turns, high - turns
    if high >= sign:
        low, high = -sign, sign - 1
    # The bits narrow the interval. A sign that is not known counts as set for the least, and as clear for the greatest.
    low = max(low, (ones & sign - 1) - (maybe & sign))
    high = min(high, (maybe & sign - 1) - (ones & sign))
    # The interval fixes the leading bits that its ends share.
    varying = (1 << ((low ^ high) & mask).bit_length()) - 1
    return Value(width, low, high, (ones | low & ~varying) & mask, maybe & (low | varying) & mask)


def constant(width: int, number: int) -> Value:
    """One integer."""
    return between(width, number, number)


def unknown(width: int, ones: int = 0, maybe: int = -1) -> Value:
    """Every integer that has the given bits."""
    return between(width, 0, 1 << width, ones, maybe)


def resize(value: Value, width: int, signed: bool = False) -> Value:
    """A value cut to fewer bits, or extended to more."""
    if width == value.width:
        return value
    sign_bits = -1 << value.width if signed else 0
    return between(width, *value.bounds(signed or width < value.width), value.ones, value.maybe | sign_bits)


def join(a: Value, b: Value) -> Value:
    """The members of either value."""
    width = min(a.width, b.width)
    a, b = resize(a, width), resize(b, width)
    return between(width, min(a.low, b.low), max(a.high, b.high), a.ones & b.ones, a.maybe | b.maybe)


def add(a: Value, b: Value) -> Value:
    """The sum. A bit is known if it is in both terms, and the least and the greatest sum carry alike into it."""
    least = a.ones + b.ones
    varying = (least ^ (a.maybe + b.maybe)) | (a.ones ^ a.maybe) | (b.ones ^ b.maybe)
    return between(a.width, a.low + b.low, a.high + b.high, least & ~varying, least | varying)


def invert(a: Value) -> Value:
    """Every bit flipped."""
    return between(a.width, ~a.high, ~a.low, ~a.maybe, ~a.ones)


def negate(a: Value) -> Value:
    """The two's complement."""
    return add(invert(a), constant(a.width, 1))


def subtract(a: Value, b: Value) -> Value:
    """The difference."""
    return add(a, negate(b))


def multiply(a: Value, b: Value) -> Value:
    """The low half of the product, which has the trailing zeros of both factors."""
    if b.exact is not None and b.exact.bit_count() == 1:
        return shift_left(a, b.exact.bit_length() - 1)
    corners = [x * y for x in (a.low, a.high) for y in (b.low, b.high)]
    alignment = (a.maybe & -a.maybe) * (b.maybe & -b.maybe)
    return between(a.width, min(corners), max(corners), 0, -alignment)


def both(a: Value, b: Value) -> Value:
    """The bitwise and."""
    greatest = min(a.bounds(signed=False)[1], b.bounds(signed=False)[1])
    return between(a.width, 0, greatest, a.ones & b.ones, a.maybe & b.maybe)


def either(a: Value, b: Value) -> Value:
    """The bitwise or."""
    if not a.maybe & b.maybe:
        return add(a, b)
    return unknown(a.width, a.ones | b.ones, a.maybe | b.maybe)


def differing(a: Value, b: Value) -> Value:
    """The bitwise exclusive or."""
    if not a.maybe & b.maybe:
        return add(a, b)
    return unknown(a.width, a.ones & ~b.maybe | b.ones & ~a.maybe, (a.maybe | b.maybe) & ~(a.ones & b.ones))


def shift_left(a: Value, count: int) -> Value:
    """A shift to the left. PTX clamps the count to the width."""
    count = min(count, a.width)
    return between(a.width, a.low << count, a.high << count, a.ones << count, a.maybe << count)


def shift_right(a: Value, count: int, signed: bool) -> Value:
    """An arithmetic or a logical shift to the right."""
    count = min(count, a.width)
    low, high = a.bounds(signed)
    sign_bits = -1 << a.width if signed else 0
    return between(a.width, low >> count, high >> count, a.ones >> count, (a.maybe | sign_bits) >> count)


def bit_field(a: Value, position: int, length: int, signed: bool) -> Value:
    """The result of `bfe`."""
    if not length or position + length > a.width:
        return unknown(a.width)
    return resize(resize(shift_right(a, position, signed=False), length), a.width, signed)


def restrict(a: Value, comparison: str, b: Value, signed: bool) -> Value | None:
    """The members of `a` that can stand in a comparison such as "lt" to one of `b`, or None if there are none."""
    low, high = a.bounds(signed)
    least, greatest = b.bounds(signed)
    if comparison in ("lt", "le", "eq"):
        high = min(high, greatest - (comparison == "lt"))
    if comparison in ("gt", "ge", "eq"):
        low = max(low, least + (comparison == "gt"))
    if comparison == "ne" and least == greatest:
        low, high = low + (low == least), high - (high == least)
    if low > high:
        return None
    narrowed = between(a.width, low, high, a.ones, a.maybe)
    return narrowed if narrowed.low <= narrowed.high and not narrowed.ones & ~narrowed.maybe else None
