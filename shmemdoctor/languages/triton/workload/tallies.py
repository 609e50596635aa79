"""Counts what one pass through a block of IR loads, stores and computes, and what a program holds in registers."""

import re
from collections.abc import Iterable

from shmemdoctor.analysis.speed.work import Product, Stretch
from shmemdoctor.languages.triton.workload.parsing import Block, Statement, Value, tiles_in

LOOPS = ("scf.for", "scf.while")
LOADS = ("tt.load", "tt.descriptor_load", "tt.descriptor_gather", "tt.experimental_descriptor_load")
STORES = ("tt.store", "tt.atomic_", "tt.descriptor_store", "tt.descriptor_reduce", "tt.experimental_descriptor_store")
_VIEWS = ("tt.trans", "tt.reshape", "tt.broadcast", "tt.expand_dims", "tt.splat", "tt.bitcast", "arith.constant")
_SLOW = ("math.", "arith.divf", "tt.extern_elementwise", "tt.precise_")
_KEEP_STRIDE = ("tt.addptr", "tt.broadcast", "tt.expand_dims", "arith.addi", "arith.ext", "arith.rem", "arith.select")
_LINE_BYTES = 128
_SLOW_COST = 8  # a multiprocessor has one unit for such functions to every eight for a multiplication
_PASSES = {"tf32": 1, "tf32x3": 3, "bf16x3": 2, "bf16x6": 3}


def stretch_of(block: Block, *, is_loop: bool) -> Stretch:
    """Leaves out the loops and branches inside the block, which are stretches of their own."""
    own = [one for one in block.statements if not one.name.startswith("scf.")]
    loads = [value for one in own if one.name in LOADS for value in one.results if value.tile]
    return Stretch(
        loaded=sum(map(_bytes_fetched, loads)),
        stored=sum(tile.bytes for one in own if one.name.startswith(STORES) for tile in tiles_in(one.text)[-1:]),
        staged=_bytes(filter(_feeds_product, loads)),
        products=tuple(_product(one) for one in own if one.name.startswith("tt.dot")),
        operations=sum(map(_operations, own)),
        reductions=sum(one.name in ("tt.reduce", "tt.scan") for one in own),
        is_innermost_loop=is_loop and not any(one.name in LOOPS for one in block.walk()),
    )


def most_held(block: Block, after: frozenset[Value] = frozenset()) -> float:
    """Returns the most bytes that are in use at once, given the values that are still needed after the block."""
    live, most = set(after), 0.0
    for statement in reversed(block.statements):
        most = max(most, _bytes(filter(_is_in_registers, live)))
        live -= set(statement.results)
        if statement.name.startswith("scf.") and statement.blocks:
            inside = [one for inner in statement.blocks for one in inner.walk()]
            own = {value for one in (statement, *inside) for inner in one.blocks for value in inner.arguments}
            own |= {value for one in inside for value in one.results}
            live |= {value for one in inside for value in one.operands} - own
            most = max(most, *(most_held(inner, frozenset(live)) for inner in statement.blocks))
        live |= set(statement.operands)
    return most


def _bytes(values: Iterable[Value]) -> float:
    return sum(value.tile.bytes for value in values if value.tile)


def _bytes_fetched(loaded: Value) -> float:
    """Memory is fetched in whole lines, also where a tile's rows are shorter."""
    assert loaded.tile is not None
    assert loaded.maker is not None
    shape = loaded.tile.shape
    row = shape[min(_dense_axes(loaded.maker.operands[0]), default=-1)] * loaded.tile.width
    return loaded.tile.bytes * max(1, _LINE_BYTES / row)


def _dense_axes(address: Value) -> set[int]:
    """Returns the axes along which addresses follow one another. A stride of one leaves no product in the IR."""
    if (maker := address.maker) is None or address.tile is None:
        return _dense_axes(address.start) if address.start else set()
    if maker.name == "tt.make_range":
        return {0}
    if not maker.name.startswith(_KEEP_STRIDE):
        return set()
    axes = set().union(*map(_dense_axes, maker.operands))
    added = re.search(r"axis = (\d+)", maker.text)
    return {axis + (axis >= int(added[1])) for axis in axes} if added else axes


def _product(statement: Statement) -> Product:
    left, *_, result = tiles_in(statement.text)
    *batch, rows, columns = result.shape
    precision = re.search(r"inputPrecision = (\w+)", statement.text)
    passes = _PASSES.get(precision[1] if precision else "", 0) if left.width == 4 else 1
    is_computed = not _is_loaded(statement.operands[0])
    return Product(rows * (batch[0] if batch else 1), columns, left.shape[-1], left.width, passes, is_computed)


def _operations(statement: Statement) -> float:
    """Integer arithmetic is left out: it makes addresses, and the compiler folds most of that away."""
    if statement.name in (*LOADS, *_VIEWS) or statement.name.startswith(("tt.dot", *STORES)):
        return 0
    tiles = [value.tile for value in (*statement.operands, *statement.results) if value.tile]
    elements = max((tile.elements for tile in tiles if tile.is_float and not tile.is_pointer), default=0)
    return elements * (_SLOW_COST if statement.name.startswith(_SLOW) else 1)


def _is_loaded(value: Value) -> bool:
    maker = value.maker
    return maker is not None and (maker.name in LOADS or (maker.name == "tt.trans" and _is_loaded(maker.operands[0])))


def _feeds_product(value: Value, steps: int = 4) -> bool:
    return any(
        user.name.startswith("tt.dot") or (steps and any(_feeds_product(one, steps - 1) for one in user.results))
        for user in value.users
    )


def _is_in_registers(value: Value) -> bool:
    """What is only multiplied as it was loaded stays in shared memory."""
    if value.tile is None or value.tile.is_pointer or not value.tile.is_float:
        return False
    if value.maker and value.maker.name in _VIEWS:
        return False
    return not (_is_loaded(value) and all(user.name.startswith(("tt.dot", "tt.trans")) for user in value.users))
