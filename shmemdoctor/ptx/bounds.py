"""Bounds the value of any operand of a kernel, over all its threads and all turns of its loops.

A `Value` is what is known of an integer: an interval and some of its bits. Each operation on values covers every
concrete result. So `%tid.x` of 128 threads lies in 0..127, and after `shl.b32` by 4 in 0..2032 with four clear bits.

A register holds what the last unguarded definition in the same block gave it, or else what any of its definitions can
give. Only the definitions that a question depends on are evaluated, again and again until nothing changes.
"""

import re
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Callable
from functools import reduce
from operator import attrgetter
from typing import NamedTuple

from shmemdoctor.ptx.syntax import NAME, Function, Instruction, integer

# An instruction stands for its result, and a register's name for the results of all its definitions.
Source = Instruction | str

_ARITHMETIC = re.compile(
    r"(mov|add|sub|neg|not|and|or|xor|shl|shr|bfe|selp|(?:mul|mad)\.(?:lo|wide)|shfl\.sync\.idx|cvt\.[su]\d+)"
    r"\.([bsu])(8|16|32|64)"
)
_COMPARISON = re.compile(r"setp\.(lt|le|gt|ge|eq|ne)\.([bsu])(16|32|64)")
_OPPOSITE = {"lt": "ge", "ge": "lt", "gt": "le", "le": "gt", "eq": "ne", "ne": "eq"}
# A value that has grown this often is given up. The index of a pipeline's buffer grows once for each stage.
_PATIENCE = 24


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


_UNARY: dict[str, Callable[[Value], Value]] = {"neg": negate, "not": invert}
_BINARY = {"add": add, "sub": subtract, "and": both, "or": either, "xor": differing}
_UNKNOWN = unknown(64)


class _NotReachedError(Exception):
    """An operand has no value so far."""


def results(instruction: Instruction) -> list[str]:
    """The registers that an instruction may write. PTX has them all in the first operand."""
    first = instruction.arguments.lstrip()
    if first.startswith("["):
        return []
    end = {"{": "}", "(": ")"}.get(first[:1], ",")
    return NAME.findall(first.partition(end)[0])


class RegisterFlow:
    """The values of a kernel's registers, where the array `base` has the address 0."""

    def __init__(self, kernel: Function, base: str) -> None:
        self._kernel = kernel
        self._fixed = {
            base: constant(64, 0),
            "%tid.x": between(32, 0, kernel.threads - 1),
            "%laneid": between(32, 0, 31),
        }
        self._known: dict[Source, Value | None] = {}
        self.definitions: dict[str, list[Instruction]] = {}
        for instruction in kernel.instructions:
            for register in results(instruction):
                self.definitions.setdefault(register, []).append(instruction)

    def value(self, operand: str, at: Instruction, width: int) -> Value:
        """What the low `width` bits of an operand can be when the instruction `at` reads it."""
        source = self.source(operand, at)
        if source is not None and source not in self._known:
            self._solve(source)
        try:
            return self._read(operand, at, width)
        except _NotReachedError:
            return unknown(width)

    def history(self, operand: str, at: Instruction) -> list[Instruction]:
        """The instructions from which an operand is computed, as far as they are followed."""
        source = self.source(operand, at)
        sources = self._readers(source, skip={}) if source else {}
        return [source for source in sources if isinstance(source, Instruction)]

    def _latest(self, register: str, at: Instruction) -> Instruction | None:
        """The last definition of a register before `at`, if it is in the same block."""
        definitions = self.definitions.get(register, [])
        before = bisect_left(definitions, at.start, key=attrgetter("start"))
        return definitions[before - 1] if before and definitions[before - 1].block == at.block else None

    def source(self, operand: str, at: Instruction) -> Source | None:
        """Where an operand gets its value, or None if it is not a register that is followed."""
        if operand not in self.definitions or operand in self._kernel.scoped:
            return None
        latest = self._latest(operand, at)
        return latest if latest and not latest.guard else operand

    def _inputs(self, source: Source) -> list[Source]:
        """The sources that `_evaluate` reads."""
        if isinstance(source, str):
            return list(self.definitions[source])
        if not _ARITHMETIC.fullmatch(source.opcode):
            return []
        reads = [(name, source) for operand in source.operands[1:] for name in NAME.findall(operand)]
        test = self._test(source) if source.family == "selp" else None
        if test:
            reads += [(operand, test) for operand in test.operands[1:]]
        sources = (self.source(operand, at) for operand, at in reads)
        return [found for found in sources if found]

    def _readers(self, goal: Source, skip: dict[Source, Value | None]) -> dict[Source, list[Source]]:
        """Every source that `goal` depends on, with the sources that read it."""
        readers: dict[Source, list[Source]] = defaultdict(list, {goal: []})
        unvisited = [goal]
        while unvisited:
            reader = unvisited.pop()
            for source in self._inputs(reader):
                if source not in skip:
                    if source not in readers:
                        unvisited.append(source)
                    readers[source].append(reader)
        return readers

    def _solve(self, goal: Source) -> None:
        """Grow the values that `goal` depends on, from nothing to a fixed point."""
        readers = self._readers(goal, skip=self._known)
        self._known.update(dict.fromkeys(readers))
        ordered = sorted(readers, key=lambda s: s.start if isinstance(s, Instruction) else self.definitions[s][0].end)
        growth: Counter[Source] = Counter()
        stale = set(readers)
        while stale:
            for source in filter(stale.__contains__, ordered):
                stale.remove(source)
                old, new = self._known[source], self._evaluate(source)
                if old and new:
                    new = join(old, new)
                if new and new != old:
                    # Every cycle passes through a register with several definitions, or is not initialised.
                    merges = isinstance(source, str) and len(self.definitions[source]) > 1
                    growth[source] += 1
                    gives_up = growth[source] > (_PATIENCE if merges else 4 * _PATIENCE)
                    self._known[source] = unknown(new.width) if gives_up else new
                    stale.update(readers[source])

    def _read(self, operand: str, at: Instruction, width: int) -> Value:
        """The value that an operand has so far."""
        source, number = self.source(operand, at), integer(operand)
        if source is not None:
            value = self._known[source]
        elif number is not None:
            value = constant(width, number)
        else:
            value = self._fixed.get(operand, _UNKNOWN)
        if value is None:
            raise _NotReachedError
        # `cvt` may write a register that is wider than its type. The further bits are not followed.
        return resize(value, width) if width <= value.width else unknown(width)

    def _evaluate(self, source: Source) -> Value | None:
        """The value of a source, given those of its inputs so far."""
        if isinstance(source, str):
            return _union([self._known[definition] for definition in self.definitions[source]])
        found = _ARITHMETIC.fullmatch(source.opcode)
        if not found or not NAME.fullmatch(source.operands[0]):
            return _UNKNOWN
        try:
            return self._compute(source, found[1], found[2] == "s", int(found[3]))
        except _NotReachedError:
            return None

    def _compute(self, at: Instruction, operation: str, signed: bool, width: int) -> Value | None:
        """The result of an arithmetic instruction."""
        operands = at.operands[1:]
        if operation == "selp":
            return _union([self._selected(at, operands[0], True, width), self._selected(at, operands[1], False, width)])
        if operation == "mov" and operands[0].startswith("{") and operands[0].count(",") == 1:
            low, high = (resize(self._read(half, at, width // 2), width) for half in operands[0][1:-1].split(","))
            return add(low, shift_left(high, width // 2))
        first = self._read(operands[0], at, width)
        if operation in ("mov", "shfl.sync.idx"):  # a value covers all threads, so also the lane that is read
            return first
        if at.family == "cvt":
            return resize(first, int(operation[len("cvt.u") :]), signed)
        if operation in _UNARY:
            return _UNARY[operation](first)
        if operation in _BINARY:
            return _BINARY[operation](first, self._read(operands[1], at, width))
        if at.family in ("mul", "mad"):
            full = 2 * width if operation.endswith("wide") else width
            second = self._read(operands[1], at, width)
            product = multiply(resize(first, full, signed), resize(second, full, signed))
            return add(product, self._read(operands[2], at, full)) if at.family == "mad" else product
        counts = [self._read(operand, at, 32).exact for operand in operands[1:]]
        match operation, counts:
            case "shl", [int(count)]:
                return shift_left(first, count)
            case "shr", [int(count)]:
                return shift_right(first, count, signed)
            case "bfe", [int(position), int(length)]:
                return bit_field(first, position, length, signed)
        return unknown(width)

    def _test(self, selection: Instruction) -> Instruction | None:
        """The integer comparison that decides a `selp`."""
        predicate = selection.operands[3]
        test = self.source(predicate, selection)
        if isinstance(test, Instruction) and _COMPARISON.fullmatch(test.opcode) and test.operands[0] == predicate:
            return test
        return None

    def _selected(self, selection: Instruction, operand: str, outcome: bool, width: int) -> Value | None:
        """The value of an operand when `selp` picks it. This bounds an index that wraps, as in `i < 3 ? i : 0`."""
        value = self._read(operand, selection, width)
        test = self._test(selection)
        if not test or test.operands[1] != operand or operand in self._kernel.scoped:
            return value
        _, comparison, kind = test.opcode.split(".")
        if int(kind[1:]) != width or self._latest(operand, test) is not self._latest(operand, selection):
            return value
        other = self._read(test.operands[2], test, width)
        return restrict(value, comparison if outcome else _OPPOSITE[comparison], other, kind[0] == "s")


def _union(candidates: list[Value | None]) -> Value | None:
    """The join of those values that exist."""
    present = [value for value in candidates if value]
    return reduce(join, present) if present else None
