"""Gives Python's operators and the functions of `triton.language` their meaning on symbolic values.

A function that is not here is not understood.
"""

import functools
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from shmemdoctor.languages.triton.tiles.algebra import (
    INFINITY,
    LANES,
    ONE,
    TILE,
    TILE_SIZE,
    ZERO,
    Atom,
    Partial,
    Poly,
    opaque,
)
from shmemdoctor.languages.triton.tiles.reading import (
    Axis,
    Condition,
    Load,
    NotUnderstoodError,
    Reading,
    Symbol,
    Write,
    has_product,
    is_reduction,
    through_a_function,
    tuple_like,
)
from shmemdoctor.languages.triton.tiles.supposing import Supposition

KNOWS_THREADS = re.compile(
    r"%(tid|ntid|laneid|lanemask|warpid|nwarpid)|\b(shfl|vote|redux|match|elect|bar|barrier|red|atom)\.\w"
    r"|(mma|matrix)(\.sync|_async)|\.shared\b|activemask|mbcnt|workitem|readlane|readfirstlane"
    r"|_dpp\b|\bds_\w+_b\d|v_permlane|v_mfma|v_wmma|s_getreg"
)
"""Matches assembly whose result depends on which thread holds a value."""
_MOST_TERMS = 64
_ELEMENTWISE = """abs ceil clamp cos div_rn erf exp exp2 fdiv floor log log2 philox rand rand4x randint randint4x
    randn randn4x rsqrt sigmoid sin sqrt sqrt_rn umulhi"""
_HINTS = "multiple_of max_contiguous max_constancy constexpr to_tensor"
_WITHOUT_EFFECT = """assume debug_barrier device_assert device_print static_assert static_print gdc_wait
    gdc_launch_dependents"""
_ALONG_AN_AXIS = {"cumsum": 0, "cumprod": 0, "associative_scan": 0, "softmax": 0, "flip": -1, "sort": -1}
_ATOMICS = {f"atomic_{name}" for name in ("add", "max", "min", "and", "or", "xor", "xchg")}


class BlockPointer(NamedTuple):
    """Stands for a block pointer, or for a tensor descriptor, whose offsets are given at each access."""

    base: Any
    shape: Sequence[Any]
    strides: Sequence[Any]
    offsets: Sequence[Any]
    block_shape: Sequence[Any]


def add(reading: Reading, left: Symbol, right: Symbol) -> Symbol:
    total = left.poly + right.poly
    for atom in (atom for atom in total.atoms if atom.kind == "floordiv"):
        whole, divisor = atom.operands
        remainder = whole - Poly.of(atom) * divisor
        if total == remainder:  # x - x // n * n
            total = reading.named("mod", None, whole, divisor)
    return Symbol(total, reading.broadcast(left.axes, right.axes))


def multiply(reading: Reading, left: Symbol, right: Symbol) -> Symbol:
    has_lanes = [any(atom.kind == "lane" for atom in value.poly.atoms) for value in (left, right)]
    if all(has_lanes) or len(left.poly.terms) * len(right.poly.terms) > _MOST_TERMS:
        return reading.computed("multiply", left, right)
    for gate, other in ((left.poly.atom, right), (right.poly.atom, left)):
        if gate and gate.kind == "either" and gate.operands == (ONE, ZERO) and _is_plain_scalar(left, right):
            return Symbol(reading.named("either", gate.name, other.poly, ZERO))
    for tile, other in ((left, right), (right, left)):
        varying = other.poly - Poly.of(other.poly.offset)
        is_index = not other.axes and any(atom.sources for atom in varying.atoms)
        if list(tile.poly.terms) == [(TILE,)] and is_index and varying.atom is None:
            # An index that is a sum is kept whole, so that it can still be told from what is added to it.
            return Symbol(tile.poly * reading.named("group", None, other.poly), tile.axes)
    return Symbol(left.poly * right.poly, reading.broadcast(left.axes, right.axes))


def divide(reading: Reading, kind: str, left: Symbol, right: Symbol) -> Symbol:
    """Returns a quotient or a remainder. `kind` is floordiv, cdiv or mod."""
    if not _is_plain_scalar(left, right):
        return reading.computed(kind, left, right)
    whole, divisor = left.poly, right.poly
    if kind == "floordiv" and divisor.atoms == (TILE,) and whole.coefficient(TILE).offset and whole.offset < 0:
        kind, whole = "cdiv", whole - divisor + ONE  # (x + TILE - 1) // TILE
    was_exact, is_exact = (whole.is_multiple(divisor, tile) for tile in (reading.old, reading.new))
    quotient = whole.divided_by(divisor) if was_exact and is_exact else None
    if quotient is not None:
        return Symbol(ZERO if kind == "mod" else quotient)
    if was_exact and not is_exact and kind != "cdiv":
        reading.object_to(f"must stay a multiple of {divisor.at(reading.new).offset}", "value")
    return Symbol(reading.named(kind, None, whole, divisor))


def choose(reading: Reading, kind: str, left: Symbol, right: Symbol) -> Symbol:
    """Returns the lesser or the greater. `kind` is min or max."""
    if _is_plain_scalar(left, right):
        lead = left.poly - right.poly
        if not lead.atoms:
            return left if (lead.offset > 0) == (kind == "max") else right
        return Symbol(reading.named(kind, None, left.poly, right.poly))
    found = left.poly.partials | right.poly.partials
    merged = {one.over for one in found if one.how == "running"}
    kept = (one for one in found if not (one.how == kind and one.over in merged))
    return reading.computed(kind, left, right, partials=through_a_function(kept, bends=True, keeps=kind))


def either(reading: Reading, condition: Symbol, left: Symbol, right: Symbol) -> Symbol:
    """Returns the value of `left if condition else right`."""
    if _is_plain_scalar(left, right, condition):
        return left if left == right else Symbol(reading.named("either", condition.poly, left.poly, right.poly))
    if (kept := guarded_by(condition.poly, left.poly, right.poly)) is not None:
        return reading.computed("where", condition, left, right, partials=kept.partials)
    test, lead = condition.poly.atom, left.poly - right.poly
    if test and test.name in ("lt", "le") and test.operands[0] in (lead, -lead) and lead.partials:
        return choose(reading, "min" if test.operands[0] == lead else "max", left, right)
    shared = Poly({term: weight for term, weight in left.poly.terms.items() if right.poly.terms.get(term) == weight})
    if not any(atom.kind == "lane" for atom in (left.poly - right.poly).atoms):
        rests = (Symbol(value.poly - shared, value.axes) for value in (left, right))
        return add(reading, Symbol(shared), reading.computed("where", condition, *rests))
    return reading.computed("where", condition, left, right)


def guarded_by(condition: Poly, one: Poly, other: Poly) -> Poly | None:
    """Returns what a choice gives unless a maximum is -inf, if it otherwise gives a constant that does no harm."""
    test = condition.atom
    if test is None or test.name not in ("eq", "ne", "lt", "le") or not test.partials:
        return None
    # The difference is `maximum + inf` or its negation, and an inequality holds in only one of the two directions.
    sign = test.operands[0].coefficient(INFINITY.atoms[0])
    if sign not in {"lt": [-ONE], "le": [ONE]}.get(test.name, [ONE, -ONE]):
        return None
    maximum = test.operands[0] * sign - INFINITY
    fill, kept = (one, other) if test.name in ("eq", "le") else (other, one)
    is_constant = all(atom.kind == "constant" for atom in fill.atoms)
    # The maximum of one tile may be written out twice.
    makings = {(value.atom.name, value.atom.operands) if value.atom else value for value in (kept, maximum)}
    if len(makings) == 1:
        return kept if is_constant else None
    # The old maximum is -inf at every first tile, so a guard on it must give what the sum would have given anyway.
    if maximum.atom and maximum.atom.name == "carried":
        return kept if Supposition({maximum.atom: -INFINITY}).value(kept) == fill else None
    # A weight of one does no harm while the new maximum is -inf, since the first real score scales it away.
    is_idle = fill == ONE and kept.atom and "exp" in str(kept.atom.name) and maximum.atom and maximum.atom.operands[1:]
    return kept if fill in (ZERO, -INFINITY) or is_idle else None


def compare(reading: Reading, name: str, left: Symbol, right: Symbol) -> Symbol:
    if name in ("gt", "ge"):
        name, left, right = name.replace("g", "l"), right, left
    difference = add(reading, left, Symbol(-right.poly, right.axes))
    if _is_plain_scalar(difference):  # it may be about the tile's edge, which is judged when all indexes are known
        reading.keep(reading.comparisons, Condition(difference.poly, True, name, reading.place))
        return Symbol(opaque(name, difference.poly))
    settled = reading.settled(_without_loop_end(reading, difference))
    reading.keep(reading.comparisons, Condition(settled.poly, False, name, reading.place))
    bounds = ((index, reading.position(index) - settled.poly) for index in settled.indexes if name == "lt")
    return reading.computed(name, settled, limits=frozenset(bounds))


def _without_loop_end(reading: Reading, difference: Symbol) -> Symbol:
    """A mask may repeat the end of the loop that it is in. That end is judged with the loop."""
    for end in (loop.end for loop in reading.loops if loop.counter in reading.counters and TILE in loop.end.leaves):
        if all(difference.poly.terms.get(term) == -weight for term, weight in end.terms.items()):
            return Symbol(difference.poly + end - reading.named("data", "end", end), difference.axes)
    return difference


def both(reading: Reading, left: Symbol, right: Symbol) -> Symbol:
    return reading.computed("and", left, right, limits=_limits_of(left) | _limits_of(right))


def _limits_of(mask: Symbol) -> frozenset[tuple[Atom, Poly]]:
    return mask.poly.atom.limits if mask.poly.atom else frozenset()


def rearranged(value: Symbol, order: Sequence[int | None]) -> Symbol:
    """Returns the value with these of its axes, in this order. None stands for a new axis."""
    last = len(value.axes) - 1
    moves = {LANES[last - old]: Poly.of(LANES[back]) for back, old in enumerate(reversed(order)) if old is not None}
    poly = value.poly.replaced(moves)
    return Symbol(poly, tuple(Axis() if old is None else value.axes[old] for old in order))


def reduced(reading: Reading, how: str, value: Symbol, axis: int | None, keep_dims: bool = False) -> Symbol:
    """Returns a reduction. One along a tile is a partial result, until a loop or an atomic has combined them all."""
    value = reading.settled(value)
    gone = range(len(value.axes)) if axis is None else [axis % len(value.axes)]
    along, partials = {value.axes[number].index for number in gone}, set[Partial]()
    for one in value.poly.partials:
        is_passed_on = one.over not in along and is_reduction(value.poly, one.over, how)
        bends = one.over in along or how != "sum" or has_product(value.poly, one.over)
        partials |= through_a_function([one], bends=bends, keeps=how if is_passed_on else "")
    for index in (value.axes[number].index for number in gone if value.axes[number].is_tile):
        if index is None:
            reading.object_to("decides how many equal values are reduced")
        elif Partial(index, "lanes") in partials:
            partials.remove(Partial(index, "lanes"))
            if how != "sum" or value.poly.atom is None or value.poly.atom.name != "summed":
                reading.doubt("the lanes' results must combine to the same for any split, as they are reduced")
        else:
            partials.add(Partial(index, how))
    axes = [
        Axis() if number in gone else one for number, one in enumerate(value.axes) if keep_dims or number not in gone
    ]
    return Symbol(opaque(how, value.poly, partials=partials), tuple(axes))


def picked(reading: Reading, value: Symbol, axis: int | None, keep_dims: bool = False) -> Symbol:
    """Returns an argmin or an argmax. Within a tile that is a lane: a position less the tile's start."""
    value = reading.settled(value)
    result, along = reduced(reading, "other", value, axis, keep_dims), value.axes[axis or 0]
    if axis is None and len(value.axes) > 1 and any(one.is_tile for one in value.axes):
        raise NotUnderstoodError("an argmin or argmax over several axes")
    return Symbol(result.poly - TILE_SIZE * Poly.of(along.index), result.axes) if along.index else result


def merged(reading: Reading, condition: Symbol, one: Any, other: Any) -> Any:
    """Returns what a variable holds after a branch that only the running kernel decides."""
    if one is other:
        return one
    if isinstance(one, (tuple, list)) and isinstance(other, (tuple, list)) and len(one) == len(other):
        return tuple_like(one, map(functools.partial(merged, reading, condition), one, other))
    if not isinstance(one, Symbol) and not isinstance(other, Symbol) and one == other:
        return one
    return either(reading, condition, reading.lift(one), reading.lift(other))


def _may_be_fraction(value: Poly) -> bool:
    """A count of comparisons is whole, whatever is compared."""
    inexact = (atom for atom in value.atoms if atom.name not in ("lt", "le", "eq", "ne"))
    return any(atom.name == "load" or any(map(_may_be_fraction, atom.operands)) for atom in inexact)


def _is_plain_scalar(*values: Symbol) -> bool:
    return not any(value.axes or value.poly.partials for value in values)


class Builtins:
    """The functions of `triton.language`. Each public method but `find` has the name and the arguments of one."""

    def __init__(self, reading: Reading) -> None:
        self._reading, self._lift = reading, reading.lift

    def find(self, name: str, *, is_math: bool = False) -> Callable[..., Any] | None:
        if name in _HINTS.split():
            return lambda value, *_, **__: value
        if name in _WITHOUT_EFFECT.split():
            return lambda *_, **__: None
        if (is_math and name != "fma") or name in _ELEMENTWISE.split():
            return functools.partial(self._elementwise, name)
        if name in _ALONG_AN_AXIS:
            return functools.partial(self._along_an_axis, name)
        if name in _ATOMICS:
            return functools.partial(self._write, name)
        return None if name == "find" or name.startswith("_") else getattr(self, name, None)

    def program_id(self, axis: int) -> Symbol:
        return Symbol(self._reading.named("program", axis))

    def num_programs(self, axis: int) -> Symbol:
        return Symbol(self._reading.named("programs", axis))

    def arange(self, start: Any, end: Any) -> Symbol:
        first = self._lift(start).poly
        axis = _axis_of(self._lift(end).poly - first)
        lanes = Poly.of(LANES[0]) if axis.is_tile else opaque("arange", axis.size)
        return Symbol(first + lanes, (axis,))

    def cast(self, input: Any, dtype: Any = None, *_: Any, bitcast: bool = False, **__: Any) -> Any:
        """Rounding a partial result to an integer, or a sum to eight bits, is a function of it. Widening is not."""
        hows = {one.how for one in self._lift(input).poly.partials} if isinstance(input, Symbol) else set()
        bits, is_integer = getattr(dtype, "primitive_bitwidth", 32), str(dtype).startswith(("int", "uint"))
        if hows and is_integer and bits > 8 and not bitcast and input.poly.atom and input.poly.atom.name == "sum":
            if bits < 64 and _may_be_fraction(input.poly):
                self._reading.doubt("a tile's sum must be a whole number already, since it is cast to one")
            return input
        is_rounded = hows & {"sum", "running"} if is_integer or bitcast else "sum" in hows and bits <= 8
        return self._reading.computed("cast", input) if is_rounded else input

    to = cast

    def full(self, shape: Sequence[Any], value: Any, dtype: Any = None) -> Symbol:
        return Symbol(self._lift(value).poly, self._axes(shape))

    def zeros(self, shape: Sequence[Any], dtype: Any = None) -> Symbol:
        return self.full(shape, 0)

    def zeros_like(self, input: Symbol) -> Symbol:
        return Symbol(ZERO, tuple(Axis(axis.size) for axis in input.axes))

    def cdiv(self, x: Any, div: Any) -> Any:
        if isinstance(x, int) and isinstance(div, int):
            return -(-x // div)
        return divide(self._reading, "cdiv", self._lift(x), self._lift(div))

    def minimum(self, x: Any, y: Any, propagate_nan: Any = None) -> Symbol:
        return choose(self._reading, "min", self._lift(x), self._lift(y))

    def maximum(self, x: Any, y: Any, propagate_nan: Any = None) -> Symbol:
        return choose(self._reading, "max", self._lift(x), self._lift(y))

    def fma(self, x: Any, y: Any, z: Any) -> Symbol:
        return add(self._reading, multiply(self._reading, self._lift(x), self._lift(y)), self._lift(z))

    def where(self, condition: Any, x: Any, y: Any) -> Symbol:
        return either(self._reading, *map(self._lift, (condition, x, y)))

    def sum(self, input: Symbol, axis: int | None = None, keep_dims: bool = False, dtype: Any = None) -> Symbol:
        return reduced(self._reading, "sum", input, axis, keep_dims)

    def _extreme(self, how: str, input: Symbol, axis: Any = None, return_indices: bool = False, **options: Any) -> Any:
        keep_dims = options.get("keep_dims", False)
        result = reduced(self._reading, how, input, axis, keep_dims)
        return (result, picked(self._reading, input, axis, keep_dims)) if return_indices else result

    max = functools.partialmethod(_extreme, "max")
    min = functools.partialmethod(_extreme, "min")

    def argmax(self, input: Symbol, axis: int | None, tie_break_left: bool = True, keep_dims: bool = False) -> Symbol:
        return picked(self._reading, input, axis, keep_dims)

    argmin = argmax

    def dot(self, input: Symbol, other: Symbol, acc: Any = None, *_: Any, **__: Any) -> Symbol:
        reading = self._reading
        *batch, rows, inner = range(len(input.axes))
        left = rearranged(reading.settled(input), [*batch, rows, inner, None])
        right = rearranged(reading.settled(other), [*batch, None, rows, inner])
        product = reduced(reading, "sum", reading.computed("multiply", left, right), -2)
        return product if acc is None else add(reading, product, self._lift(acc))

    def trans(self, input: Symbol, *dims: Any) -> Symbol:
        rank = len(input.axes)
        return rearranged(input, _spread(dims) or [*range(rank - 2), rank - 1, rank - 2])

    permute = trans

    def expand_dims(self, input: Symbol, axis: int) -> Symbol:
        order: list[int | None] = list(range(len(input.axes)))
        order.insert(axis % (len(order) + 1), None)
        return rearranged(input, order)

    def broadcast_to(self, input: Symbol, *shape: Any) -> Symbol:
        return Symbol(input.poly, self._reading.broadcast(input.axes, self._axes(_spread(shape))))

    def reshape(self, input: Symbol, *shape: Any, can_reorder: bool = False) -> Symbol:
        """A tile's axis may only be passed through, with the same elements before it and after it."""
        value, axes = self._reading.settled(input), list(self._axes(_spread(shape)))
        before, after = _tiles_by_stride(value.axes), _tiles_by_stride(axes)
        if before.keys() != after.keys() or (before and can_reorder):
            raise NotUnderstoodError("a reshape of a tile")
        for key, number in after.items():
            axes[number] = value.axes[before[key]]
        return Symbol(self._reading.computed("reshape", value).poly, tuple(axes))

    def split(self, a: Symbol) -> tuple[Symbol, Symbol]:
        value = self._reading.settled(a)
        if value.axes and value.axes[-1].is_tile:
            raise NotUnderstoodError("a split of a tile")
        first, second = (Symbol(self._reading.computed("split", value).poly, value.axes[:-1]) for _ in range(2))
        return first, second

    def join(self, a: Symbol, b: Symbol) -> Symbol:
        pair = self._reading.computed("join", a, b)
        return Symbol(pair.poly, (*pair.axes, Axis(Poly.of(2))))

    def make_block_ptr(
        self, base: Any, shape: Any, strides: Any, offsets: Any, block_shape: Any, order: Any
    ) -> BlockPointer:
        return BlockPointer(base, *(_spread((one,)) for one in (shape, strides, offsets, block_shape)))

    def make_tensor_descriptor(self, base: Any, shape: Any, strides: Any, block_shape: Any, **_: Any) -> BlockPointer:
        return self.make_block_ptr(base, shape, strides, [0] * len(block_shape), block_shape, None)

    def advance(self, base: BlockPointer, offsets: Any) -> BlockPointer:
        pairs = zip(base.offsets, _spread((offsets,)), strict=True)
        return base._replace(offsets=tuple(add(self._reading, *map(self._lift, pair)) for pair in pairs))

    def load(self, pointer: Any, mask: Any = None, other: Any = None, boundary_check: Any = (), **_: Any) -> Symbol:
        if isinstance(pointer, BlockPointer) and mask is not None:  # a descriptor's method, which takes offsets here
            address, inside = self._addressed(self.advance(pointer, mask), None, range(len(mask)))
            other = None
        else:
            address, inside = self._addressed(pointer, mask, _spread((boundary_check or (),)))
        reading = self._reading
        loaded = reading.computed("load", address, inside, 0 if other is None else other)
        reading.keep(reading.loads, Load(loaded.poly.atoms[0].operands[0], tuple(reading.counters), reading.place))
        return loaded

    def store(self, pointer: Any, value: Any, mask: Any = None, boundary_check: Any = (), **_: Any) -> None:
        self._write("store", pointer, value, mask, checked=_spread((boundary_check or (),)))

    def inline_asm_elementwise(self, asm: str, constraints: str, args: Any, dtype: Any, *_: Any, **__: Any) -> Any:
        if "%" in asm or "[" in asm or KNOWS_THREADS.search(asm):
            raise NotUnderstoodError("assembly that reads a special register, memory or another thread")
        result = self._reading.computed("assembly", *args)
        return (result,) * len(dtype) if isinstance(dtype, (tuple, list)) else result

    def _write(
        self, name: str, pointer: Any, val: Any, mask: Any = None, *_: Any, checked: Any = (), **__: Any
    ) -> Symbol:
        if isinstance(pointer, BlockPointer) and isinstance(val, (tuple, list)):  # a descriptor's method
            pointer, val, mask, checked = self.advance(pointer, val), mask, None, range(len(val))
        reading = self._reading
        address, inside = self._addressed(pointer, mask, checked)
        address, value = reading.settled(address), reading.settled(val)
        target = reading.computed(name, address, inside)
        if not reading.computed(name, target, value).indexes <= address.indexes and name == "store":
            reading.object_to("decides which of several values is stored last")
        write = Write(name, target, value, _limits_of(inside), tuple(reading.counters), reading.place)
        reading.keep(reading.writes, write)
        return reading.tile_dependent(target.axes)  # what an atomic returns depends on the order of the programs

    def _addressed(self, pointer: Any, mask: Any, checked: Sequence[int]) -> tuple[Symbol, Symbol]:
        """Returns the addresses, and the mask that says which of them are used."""
        reading = self._reading
        if not isinstance(pointer, BlockPointer):
            return self._lift(pointer), reading.settled(1 if mask is None else mask)
        address, inside, rank = self._lift(pointer.base), Symbol(ONE), len(pointer.block_shape)
        for number, size in enumerate(pointer.block_shape):
            lanes = rearranged(self.arange(0, size), [0 if other == number else None for other in range(rank)])
            at = add(reading, lanes, self._lift(pointer.offsets[number]))
            stride = self._lift(pointer.strides[number]).poly
            address = add(reading, address, Symbol(at.poly * stride, at.axes))
            if number in checked:
                below = compare(reading, "lt", at, self._lift(pointer.shape[number]))
                inside = both(reading, inside, below)
        return address, inside

    def _elementwise(self, name: str, *operands: Any, **named: Any) -> Any:
        result = self._reading.computed(name, *operands, *named.values())
        return (result,) * 4 if name.endswith("4x") or name == "philox" else result

    def _along_an_axis(self, name: str, input: Symbol, *others: Any, **named: Any) -> Symbol:
        axis = others[0] if others else named.get("axis", named.get("dim"))
        if input.axes[_ALONG_AN_AXIS[name] if axis is None else axis].is_tile:
            self._reading.object_to(f"decides where {name} starts again", "chunk")
        return self._reading.computed(name, input)

    def _axes(self, shape: Sequence[Any]) -> tuple[Axis, ...]:
        return tuple(_axis_of(self._lift(size).poly) for size in shape)


def _axis_of(size: Poly) -> Axis:
    if TILE in size.leaves and list(size.terms) != [(TILE,)]:
        raise NotUnderstoodError("a size that is no plain multiple of the tile")
    return Axis(size)


def _spread(arguments: Sequence[Any]) -> tuple[Any, ...]:
    """Triton takes a list of dimensions either as one argument or as several."""
    return tuple(arguments[0] if len(arguments) == 1 and isinstance(arguments[0], (tuple, list)) else arguments)


def _tiles_by_stride(axes: Sequence[Axis]) -> dict[tuple[Poly, Poly], int]:
    found, stride = {}, Poly.of(1)
    for number in reversed(range(len(axes))):
        if axes[number].is_tile:
            found[axes[number].size, stride] = number
        stride *= axes[number].size
    return found
