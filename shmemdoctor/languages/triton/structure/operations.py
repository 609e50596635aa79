"""Gives the functions of `triton.language` their meaning on symbolic values. Any other is not understood."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from shmemdoctor.languages.triton.structure import arithmetic, memory
from shmemdoctor.languages.triton.structure.algebra import TILE_SIZE, ZERO, Atom, Poly
from shmemdoctor.languages.triton.structure.memory import Block
from shmemdoctor.languages.triton.structure.reading import Axis, NotUnderstoodError, Reading, Value

_ELEMENTWISE = """abs ceil clamp cos div_rn erf exp exp2 fdiv floor fma log log2 philox rand rand4x randint randint4x
    randn randn4x rsqrt sigmoid sin sqrt sqrt_rn umulhi"""
_HINTS = "multiple_of max_contiguous max_constancy to cast constexpr to_tensor"
_WITHOUT_EFFECT = "assume debug_barrier device_assert device_print static_assert static_print gdc_wait"
_WITHOUT_EFFECT += " gdc_launch_dependents"
_ALONG_AN_AXIS = {"cumsum": 0, "cumprod": 0, "associative_scan": 0, "softmax": 0, "flip": -1, "sort": -1}
_ATOMICS = ("add", "max", "min", "and", "or", "xor", "xchg")


class Operations:
    """Each public method is named after the function that it stands for, and takes the same arguments."""

    def __init__(self, reading: Reading) -> None:
        self._reading, self._lift = reading, reading.lift

    def find(self, name: str, *, is_math: bool = False) -> Callable[..., Any] | None:
        if name in _HINTS.split():
            return lambda value, *_, **__: value
        if name in _WITHOUT_EFFECT.split():
            return lambda *_, **__: None
        if is_math or name in _ELEMENTWISE.split():
            return functools.partial(self._elementwise, name)
        if name in _ALONG_AN_AXIS:
            return functools.partial(self._along_an_axis, name)
        if name.removeprefix("atomic_") in _ATOMICS and name.startswith("atomic_"):
            return functools.partial(self._atomic, name)
        return None if name == "find" or name.startswith("_") else getattr(self, name, None)

    def program_id(self, axis: int) -> Value:
        return Value(self._reading.named("program", axis))

    def num_programs(self, axis: int) -> Value:
        return Value(self._reading.named("programs", axis))

    def arange(self, start: Any, end: Any) -> Value:
        return arithmetic.arange(self._reading, self._lift(start), self._lift(end))

    def full(self, shape: Sequence[Any], value: Any, dtype: Any = None) -> Value:
        return Value(self._lift(value).poly, self._axes(shape))

    def zeros(self, shape: Sequence[Any], dtype: Any = None) -> Value:
        return self.full(shape, 0)

    def zeros_like(self, input: Value) -> Value:
        return Value(ZERO, tuple(Axis(axis.size) for axis in input.axes))

    def cdiv(self, x: Any, div: Any) -> Any:
        if isinstance(x, int) and isinstance(div, int):
            return -(-x // div)
        return arithmetic.divide(self._reading, "cdiv", self._lift(x), self._lift(div))

    def minimum(self, x: Any, y: Any, propagate_nan: Any = None) -> Value:
        return arithmetic.choose(self._reading, "min", self._lift(x), self._lift(y))

    def maximum(self, x: Any, y: Any, propagate_nan: Any = None) -> Value:
        return arithmetic.choose(self._reading, "max", self._lift(x), self._lift(y))

    def where(self, condition: Any, x: Any, y: Any) -> Value:
        return arithmetic.either(self._reading, *map(self._lift, (condition, x, y)))

    def sum(self, input: Value, axis: int | None = None, keep_dims: bool = False, dtype: Any = None) -> Value:
        return arithmetic.reduced(self._reading, "sum", input, axis, keep_dims)

    def _extreme(self, how: str, input: Value, axis: Any = None, return_indices: bool = False, **options: Any) -> Any:
        keep_dims = options.get("keep_dims", False)
        result = arithmetic.reduced(self._reading, how, input, axis, keep_dims)
        return (result, arithmetic.picked(self._reading, input, axis, keep_dims)) if return_indices else result

    max = functools.partialmethod(_extreme, "max")
    min = functools.partialmethod(_extreme, "min")

    def argmax(self, input: Value, axis: int | None, tie_break_left: bool = True, keep_dims: bool = False) -> Value:
        return arithmetic.picked(self._reading, input, axis, keep_dims)

    argmin = argmax

    def dot(self, input: Value, other: Value, acc: Any = None, *_: Any, **__: Any) -> Value:
        product = arithmetic.dot(self._reading, input, other)
        return product if acc is None else arithmetic.add(self._reading, product, self._lift(acc))

    def trans(self, input: Value, *dims: Any) -> Value:
        rank = len(input.axes)
        return arithmetic.rearranged(input, _spread(dims) or [*range(rank - 2), rank - 1, rank - 2])

    permute = trans

    def expand_dims(self, input: Value, axis: int) -> Value:
        order: list[int | None] = list(range(len(input.axes)))
        order.insert(axis % (len(order) + 1), None)
        return arithmetic.rearranged(input, order)

    def broadcast_to(self, input: Value, *shape: Any) -> Value:
        return Value(input.poly, self._reading.broadcast(input.axes, self._axes(_spread(shape))))

    def reshape(self, input: Value, *shape: Any, can_reorder: bool = False) -> Value:
        """A tile's axis may only be passed through, with the same elements before it and after it."""
        value, axes = self._reading.settled(input), list(self._axes(_spread(shape)))
        before, after = _tiles_by_stride(value.axes), _tiles_by_stride(axes)
        if before.keys() != after.keys() or (before and can_reorder):
            raise NotUnderstoodError("a reshape of a tile")
        for key, number in after.items():
            axes[number] = value.axes[before[key]]
        return Value(self._reading.computed("reshape", value).poly, tuple(axes))

    def split(self, a: Value) -> tuple[Value, Value]:
        value = self._reading.settled(a)
        arithmetic.require_untiled(Value(ZERO, value.axes[-1:]), "a split of a tile")
        first, second = (Value(self._reading.computed("split", value).poly, value.axes[:-1]) for _ in range(2))
        return first, second

    def join(self, a: Value, b: Value) -> Value:
        pair = self._reading.computed("join", a, b)
        return Value(pair.poly, (*pair.axes, Axis(Poly.of(2))))

    def make_block_ptr(self, base: Any, shape: Any, strides: Any, offsets: Any, block_shape: Any, order: Any) -> Block:
        return Block(base, *(_spread((one,)) for one in (shape, strides, offsets, block_shape)))

    def make_tensor_descriptor(self, base: Any, shape: Any, strides: Any, block_shape: Any, **_: Any) -> Block:
        return self.make_block_ptr(base, shape, strides, [0] * len(block_shape), block_shape, None)

    def advance(self, base: Block, offsets: Any) -> Block:
        return memory.advanced(self._reading, base, _spread((offsets,)))

    def load(self, pointer: Any, mask: Any = None, other: Any = None, boundary_check: Any = (), **_: Any) -> Value:
        if isinstance(pointer, Block) and mask is not None:  # a descriptor's method, which takes offsets here
            return memory.load(self._reading, self.advance(pointer, mask), None, None, range(len(mask)))
        return memory.load(self._reading, pointer, mask, other, _spread((boundary_check or (),)))

    def store(self, pointer: Any, value: Any, mask: Any = None, boundary_check: Any = (), **_: Any) -> None:
        self._atomic("store", pointer, value, mask, checked=_spread((boundary_check or (),)))

    def inline_asm_elementwise(self, asm: str, constraints: str, args: Any, dtype: Any, *_: Any, **__: Any) -> Any:
        if "%" in asm.replace("%%", "") or "[" in asm:
            raise NotUnderstoodError("assembly that reads a special register or memory")
        result = self._reading.computed("assembly", *args)
        return (result,) * len(dtype) if isinstance(dtype, (tuple, list)) else result

    def _atomic(
        self, name: str, pointer: Any, val: Any, mask: Any = None, *_: Any, checked: Any = (), **__: Any
    ) -> Value:
        if isinstance(pointer, Block) and isinstance(val, (tuple, list)):  # a descriptor's method
            pointer, val, mask, checked = self.advance(pointer, val), mask, None, range(len(val))
        result = memory.write(self._reading, name, pointer, val, mask, checked)
        # What an atomic returns depends on the order of the programs, and so on the tile.
        return Value(self._reading.named("group", None, Poly.of(Atom("data")) * TILE_SIZE), result.axes)

    def _elementwise(self, name: str, *operands: Any, **named: Any) -> Any:
        result = self._reading.computed(name, *operands, *named.values())
        return (result,) * 4 if name.endswith("4x") or name == "philox" else result

    def _along_an_axis(self, name: str, input: Value, *others: Any, **named: Any) -> Value:
        axis = others[0] if others else named.get("axis", named.get("dim"))
        if input.axes[_ALONG_AN_AXIS[name] if axis is None else axis].is_tile:
            self._reading.object_to(f"decides where {name} starts again", "chunk")
        return self._reading.computed(name, input)

    def _axes(self, shape: Sequence[Any]) -> tuple[Axis, ...]:
        return tuple(arithmetic.axis_of(self._lift(size)) for size in shape)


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
