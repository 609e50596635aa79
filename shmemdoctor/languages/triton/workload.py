"""Works out what a launch does, from its kernel's IR, its real arguments and its real grid.

`stretch_of` counts what one pass through a block of IR loads, stores and computes. A `_Follower` takes a sample of
programs through the kernel's scalar arithmetic, to count how often each block runs. `work_of` puts the two together.
"""

import itertools
import math
import operator
import random
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch

from shmemdoctor.analysis.estimate import Product, Stretch, UnmodelledError, Work
from shmemdoctor.languages.triton.ir import Block, IrValue, Operation, kernel_of, tiles_in
from shmemdoctor.tensors import marks
from shmemdoctor.tensors.arguments import bytes_of, on_plain_cpu, tensors_of

_LOOPS = ("scf.for", "scf.while")
_LOADS = ("tt.load", "tt.descriptor_load", "tt.descriptor_gather", "tt.experimental_descriptor_load")
_STORES = ("tt.store", "tt.atomic_", "tt.descriptor_store", "tt.descriptor_reduce", "tt.experimental_descriptor_store")
_VIEWS = ("tt.trans", "tt.reshape", "tt.broadcast", "tt.expand_dims", "tt.splat", "tt.bitcast", "arith.constant")
_SLOW = ("math.", "arith.divf", "tt.extern_elementwise", "tt.precise_")
_KEEP_STRIDE = ("tt.addptr", "tt.broadcast", "tt.expand_dims", "arith.addi", "arith.ext", "arith.rem", "arith.select")
_LINE_BYTES = 128
_SLOW_COST = 8  # a multiprocessor has one unit for such functions to every eight for a multiplication
_PASSES = {"tf32": 1, "tf32x3": 3, "bf16x3": 2, "bf16x6": 3}
_SAMPLED_PROGRAMS = 96
_MOST_TRIPS_FOLLOWED = 8
_MOST_TRIPS_IN_ORDER = 128
_MOST_TRIPS_OF_WHILE = 2048
_MOST_STEPS = 200_000
_UNKNOWN_LENGTH = "the length of one of its loops depends on values that are not known"
# So many of the first operands of each of these decide where the program goes.
_CONDITIONS = {"scf.for": 3, "scf.if": 1, "scf.condition": 1, "cf.cond_br": 1}
_ARITHMETIC: dict[str, Callable[..., Any]] = {
    **{f"{name}i": getattr(operator, f"__{name}__") for name in ("add", "sub", "mul", "and", "or", "xor")},
    "shli": operator.lshift,
    "ceildivsi": lambda whole, divisor: -(-whole // divisor),
    **dict.fromkeys(("divsi", "divui"), lambda whole, divisor: int(whole / divisor)),
    **dict.fromkeys(("remsi", "remui"), lambda whole, divisor: whole - int(whole / divisor) * divisor),
    **dict.fromkeys(("shrsi", "shrui"), operator.rshift),
    **dict.fromkeys(("minsi", "minui"), min),
    **dict.fromkeys(("maxsi", "maxui"), max),
    **dict.fromkeys(("extsi", "extui", "trunci", "index_cast", "bitcast"), int),
    "select": lambda condition, first, second: first if condition else second,
    "addptr": lambda pointer, offset: lambda at: pointer(at + offset),
    "load": lambda pointer, mask=True, other=0: pointer(0) if mask else other,
}

_Elements = Callable[[int], int | None]
"""Gives the element of an integer tensor at an offset, or None where that is not known."""


def work_of(code: str, arguments: Mapping[str, Any], constants: Mapping[str, Any], grid: Sequence[int]) -> Work:
    """Counts a launch's work. `constants` names the arguments that were compiled in, and are not in the IR."""
    if not all(grid):
        raise UnmodelledError("its grid is empty")
    if "#ttg." in code:
        raise UnmodelledError("it is written in Gluon, below the IR that is read")
    kernel = kernel_of(code)
    operations = list(kernel.inside())
    if any(one.name == "tt.call" for one in operations):
        raise UnmodelledError("it calls a function that is not inlined")
    stretches = {block: stretch_of(block, is_loop=False) for block in kernel.blocks}
    for one in (one for one in operations if one.name.startswith("scf.")):
        stretches |= {block: stretch_of(block, is_loop=one.name in _LOOPS) for block in one.blocks}
    passed = [value for name, given in arguments.items() for value in _passed(name, given, constants)]
    parameters = _spread(passed, len(kernel.blocks[0].arguments))
    with on_plain_cpu():
        follower = _Follower(kernel, [one if isinstance(one, int) else _elements_of(one) for one in parameters], grid)
        runs = [follower.runs(program) for program in _sample(grid)]
        data = sum(tensor.numel() * tensor.element_size() for tensor in tensors_of(passed))
    rows = tuple(tuple(found[block] for block in stretches) for found in runs)
    held = max(map(most_held, kernel.blocks))
    has_hazard = any(map(may_load_own_stores, operations))
    return Work(math.prod(grid), tuple(stretches.values()), rows, held, data, has_hazard)


def stretch_of(block: Block, *, is_loop: bool) -> Stretch:
    """Counts one pass through a block, without the loops and branches in it, which are stretches of their own."""
    own = [one for one in block.operations if not one.name.startswith("scf.")]
    loads = [value for one in own if one.name in _LOADS for value in one.results if value.tile]
    return Stretch(
        loaded=sum(map(_bytes_fetched, loads)),
        stored=sum(tile.bytes for one in own if one.name.startswith(_STORES) for tile in tiles_in(one.text)[-1:]),
        staged=_bytes(filter(_feeds_product, loads)),
        products=tuple(_product(one) for one in own if one.name.startswith("tt.dot")),
        operations=sum(map(_arithmetic_in, own)),
        reductions=sum(one.name in ("tt.reduce", "tt.scan") for one in own),
        is_innermost_loop=is_loop and not any(one.name in _LOOPS for one in block.walk()),
    )


def most_held(block: Block, after: frozenset[IrValue] = frozenset()) -> float:
    """Returns the most bytes that are in use at once, given the values that are still needed after the block."""
    live, most = set(after), 0.0
    for operation in reversed(block.operations):
        most = max(most, _bytes(filter(_is_in_registers, live)))
        live -= set(operation.results)
        if _is_control(operation):
            inside = list(operation.inside())
            own = {value for one in (operation, *inside) for inner in one.blocks for value in inner.arguments}
            own |= {value for one in inside for value in one.results}
            live |= {value for one in inside for value in one.operands} - own
            most = max(most, *(most_held(inner, frozenset(live)) for inner in operation.blocks))
        live |= set(operation.operands)
    return most


def _is_control(operation: Operation) -> bool:
    """Tells whether the operation is a loop or a branch."""
    return operation.name.startswith("scf.") and bool(operation.blocks)


def _bytes(values: Iterable[IrValue]) -> float:
    return sum(value.tile.bytes for value in values if value.tile)


def _bytes_fetched(loaded: IrValue) -> float:
    """Memory is fetched in whole lines, also where a tile's rows are shorter."""
    assert loaded.tile is not None
    assert loaded.maker is not None
    shape = loaded.tile.shape
    row = shape[min(_dense_axes(loaded.maker.operands[0]), default=-1)] * loaded.tile.width
    return loaded.tile.bytes * max(1, _LINE_BYTES / row)


def _dense_axes(address: IrValue) -> set[int]:
    """Returns the axes along which addresses follow one another. A stride of one leaves no product in the IR."""
    maker = address.maker
    if maker is None or address.tile is None:
        return _dense_axes(address.start) if address.start else set()
    if maker.name == "tt.make_range":
        return {0}
    if not maker.name.startswith(_KEEP_STRIDE):
        return set()
    axes = set().union(*map(_dense_axes, maker.operands))
    added = re.search(r"axis = (\d+)", maker.text)
    return {axis + (axis >= int(added[1])) for axis in axes} if added else axes


def _product(operation: Operation) -> Product:
    left, *_, result = tiles_in(operation.text)
    *batch, rows, columns = result.shape
    precision = re.search(r"inputPrecision = (\w+)", operation.text)
    passes = _PASSES.get(precision[1] if precision else "", 0) if left.width == 4 else 1
    is_computed = not _is_loaded(operation.operands[0])
    return Product(rows * (batch[0] if batch else 1), columns, left.shape[-1], left.width, passes, is_computed)


def _arithmetic_in(operation: Operation) -> float:
    """Integer arithmetic is left out: it makes addresses, and the compiler folds most of that away."""
    if operation.name in (*_LOADS, *_VIEWS) or operation.name.startswith(("tt.dot", *_STORES)):
        return 0
    tiles = [value.tile for value in (*operation.operands, *operation.results) if value.tile]
    elements = max((tile.elements for tile in tiles if tile.is_float and not tile.is_pointer), default=0)
    return elements * (_SLOW_COST if operation.name.startswith(_SLOW) else 1)


def _is_loaded(value: IrValue) -> bool:
    maker = value.maker
    return maker is not None and (maker.name in _LOADS or (maker.name == "tt.trans" and _is_loaded(maker.operands[0])))


def _feeds_product(value: IrValue, steps: int = 4) -> bool:
    return any(
        user.name.startswith("tt.dot") or (steps and any(_feeds_product(one, steps - 1) for one in user.results))
        for user in value.users
    )


def _is_in_registers(value: IrValue) -> bool:
    """What is only multiplied as it was loaded stays in shared memory."""
    if value.tile is None or value.tile.is_pointer or not value.tile.is_float:
        return False
    if value.maker and value.maker.name in _VIEWS:
        return False
    return not (_is_loaded(value) and all(user.name.startswith(("tt.dot", "tt.trans")) for user in value.users))


def may_load_own_stores(loop: Operation) -> bool:
    """Tells whether a deeper pipeline could change a result, by moving a load ahead of an earlier trip's store.

    Any store counts, since an edit also serves later launches, which may give two parameters the same memory.
    """
    inside = list(loop.inside()) if loop.name in _LOOPS else []
    is_asked_for = "tt.num_stages" in loop.closing or "tt.flatten" in loop.closing
    if not is_asked_for and any(one.name in _LOOPS for one in inside):  # only an innermost loop is pipelined unasked
        return False
    return any(one.name.startswith(_STORES) or "pure = false" in one.text for one in inside)


class _Follower:
    """Follows one program at a time through a kernel's scalar arithmetic, to count how often each block runs."""

    def __init__(self, kernel: Operation, arguments: Sequence[int | _Elements | None], grid: Sequence[int]) -> None:
        self._kernel, self._grid = kernel, grid
        self._arguments = dict(zip(kernel.blocks[0].arguments, arguments, strict=True))
        self._known: dict[IrValue, Any] = {}
        self._runs: dict[Block, float] = {}
        self._program: Sequence[int] = ()
        self._followed: dict[Block, list[Operation]] = {}
        self._steps = 0
        self._deciding = _deciding_values(kernel)

    def runs(self, program: Sequence[int]) -> dict[Block, float]:
        self._known, self._runs, self._program = dict(self._arguments), defaultdict(float), program
        labelled, block = {one.label: one for one in self._kernel.blocks}, self._kernel.blocks[0]
        for _ in self._kernel.blocks:
            self._run(block, (), 1)
            last = block.operations[-1]
            targets = [labelled[label] for label in re.findall(r"\^\w+", last.text)]
            if not targets:
                break
            condition = self._known.get(last.operands[0]) if len(targets) > 1 else True
            # A program that may or may not return early is taken to do its work.
            block = max(targets, key=lambda one: len(one.operations)) if condition is None else targets[not condition]
        return self._runs

    def _run(self, block: Block, arguments: Sequence[Any], weight: float) -> list[Any]:
        """Returns what the block yields."""
        self._runs[block] += weight
        self._steps += 1
        if self._steps > _MOST_STEPS:
            raise UnmodelledError("its loops take too long to follow")
        self._known.update(zip(block.arguments, arguments, strict=False))
        if block not in self._followed:
            self._followed[block] = [one for one in block.operations if self._decides(one)]
        for operation in self._followed[block]:
            given = [self._known.get(one) for one in operation.operands]
            control = {"scf.for": self._for, "scf.while": self._while, "scf.if": self._if}.get(operation.name)
            results = control(operation, given, weight) if control else [self._scalar(operation, given)]
            self._known.update(dict.fromkeys(operation.results))
            self._known.update(zip(operation.results, results, strict=False))
        last = block.operations[-1:]
        return [self._known.get(value) for one in last if one.name.startswith("scf.") for value in one.operands]

    def _decides(self, operation: Operation) -> bool:
        return _is_control(operation) or not self._deciding.isdisjoint(operation.results)

    def _scalar(self, operation: Operation, given: list[Any]) -> Any:
        name, word = operation.name.partition(".")[2], operation.text.strip().partition(" ")[0].rstrip(",")
        if name == "constant":
            return int(word) if word.lstrip("-").isdigit() else {"true": True, "false": False}.get(word)
        if name in ("get_program_id", "get_num_programs"):
            return (self._program if name == "get_program_id" else self._grid)["xyz".index(word)]
        function = getattr(operator, word[-2:]) if name == "cmpi" else _ARITHMETIC.get(name)
        try:
            return None if function is None or None in given else function(*given)
        except (ZeroDivisionError, ValueError):
            return None

    def _if(self, operation: Operation, given: list[Any], weight: float) -> list[Any]:
        if given[0] is None:
            for block in operation.blocks:
                self._run(block, (), weight / 2)
            return []
        taken = operation.blocks[:1] if given[0] else operation.blocks[1:]
        return self._run(taken[0], (), weight) if taken else []

    def _for(self, operation: Operation, given: list[Any], weight: float) -> list[Any]:
        (start, end, step, *carried), (body,) = given, operation.blocks
        if start is None or end is None or not step:
            raise UnmodelledError(_UNKNOWN_LENGTH)
        trips = range(start, end, step)
        if not self._deciding.isdisjoint((*body.arguments[1:], *operation.results)):  # each trip needs the last
            followed = trips[:_MOST_TRIPS_IN_ORDER]
        elif any(_is_control(one) for one in body.operations):
            followed = trips[:: max(1, len(trips) // _MOST_TRIPS_FOLLOWED)]
        else:
            followed = trips[:1]
        for counter in followed:
            carried = self._run(body, [counter, *carried], weight * len(trips) / len(followed))
        return carried if len(followed) == len(trips) else []

    def _while(self, operation: Operation, given: list[Any], weight: float) -> list[Any]:
        test, body = operation.blocks
        for _ in range(_MOST_TRIPS_OF_WHILE):
            goes_on, *given = self._run(test, given, weight)
            if goes_on is None and any(value.tile for one in body.walk() for value in one.results):
                raise UnmodelledError(_UNKNOWN_LENGTH)
            if not goes_on:  # which includes a loop that waits for a lock
                return given if goes_on is not None else []
            given = self._run(body, given, weight)
        raise UnmodelledError(f"one of its loops makes more than {_MOST_TRIPS_OF_WHILE} trips of unknown step")


def _deciding_values(kernel: Operation) -> set[IrValue]:
    """Returns the scalars on which a loop's length or a branch depends. Nothing else is worked out."""
    sources: dict[IrValue, list[IrValue]] = defaultdict(list)
    pending = []
    for one in kernel.inside():
        pending += one.operands[: _CONDITIONS.get(one.name, 0)]
        if _is_control(one):
            ends = [block.operations[-1].operands for block in one.blocks if block.operations]
            rows = [one.results, *ends, *(block.arguments for block in one.blocks)]
            if one.name != "scf.if":  # whose only operand is its condition
                rows.append(one.operands)
            # Counted from the end, the values at one place are the forms of one variable.
            for place in range(1, len(one.results) + 1):
                forms = [row[-place] for row in rows if len(row) >= place]
                for form in (value for value in forms if value.maker in (None, one)):
                    sources[form] += forms
        else:
            sources.update(dict.fromkeys(one.results, one.operands))
    found: set[IrValue] = set()
    while pending:
        value = pending.pop()
        if value not in found and value.tile is None:
            found.add(value)
            pending += sources[value]
    return found


def _passed(name: str, value: Any, constants: Mapping[str, Any]) -> Iterator[Any]:
    if name in constants or value is None:
        return
    if isinstance(value, tuple):
        for number, item in enumerate(value):
            yield from _passed(f"{name}.{number}", item, constants)
    else:
        yield value


def _spread(passed: Sequence[Any], count: int) -> list[Any]:
    """A tensor descriptor is spread over several parameters. How many depends on the GPU and on Triton."""
    for per_axis, others in itertools.product((2, 4), (1, 2, 3, 4)):
        found = []
        for value in passed:
            axes = len(getattr(value, "block_shape", ()))
            found += [value] * (per_axis * axes + others if axes else 1)
        if len(found) == count:
            return found
    raise UnmodelledError("its arguments could not be matched with its IR")


def _elements_of(tensor: Any) -> _Elements | None:
    if not isinstance(tensor, torch.Tensor) or tensor.is_floating_point():
        return None
    storage = marks.storage_of(tensor)
    if storage.device.type != "cpu" or marks.origins_of([storage]):
        return None
    width, first, memory = tensor.element_size(), tensor.storage_offset(), bytes_of(storage)

    def read(offset: int) -> int | None:
        at = (first + offset) * width
        data = memory[at : at + width].tobytes() if at >= 0 else b""
        return int.from_bytes(data, "little", signed=tensor.dtype.is_signed) if data else None

    return read


def _sample(grid: Sequence[int]) -> list[tuple[int, ...]]:
    """Spreads the programs evenly along each axis, in an order that no other axis shares."""
    if math.prod(grid) <= _SAMPLED_PROGRAMS:
        return list(itertools.product(*map(range, grid)))
    generator, places = random.Random(0), [(number + 0.5) / _SAMPLED_PROGRAMS for number in range(_SAMPLED_PROGRAMS)]
    axes = [[int(place * size) for place in generator.sample(places, len(places))] for size in grid]
    return list(zip(*axes, strict=True))
