"""Reads Helion's trace of a kernel, to find the block sizes that cannot be turned on Helion's word alone.

Helion derives the grid and the masks from the block sizes, and its autotuner turns them freely. But nothing stops a
kernel from depending on where its tiles end. So each loop is worked through on a model, once as a single tile and once
cut in two, and both must store and carry out the same.
"""

import ast
import hashlib
import math
import operator
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch.fx.node import map_arg
from torch.utils._pytree import tree_leaves

from shmemdoctor.languages.helion.configs import BLOCKS, element

REGISTERED = "it comes from hl.register_block_size, so the kernel may size its buffers by it"
_WHOLE, _CUT = [(0, 1, 2)], [(0,), (1, 2)]
_DRAWS, _DRAWS_WITH_EXTREMES = 2, 64  # which operand is the extreme differs from draw to draw
_LOOPS = {"_for_loop", "_for_loop_step"}
_CASTS = {"convert_element_type", "_to_copy"}
_RESHAPES = {"view", "reshape", "_unsafe_view", "subscript", "squeeze", "unsqueeze"}
_COPIES = {"_new_var", "_mask_to", "clone", "alias"}
_EXTREMES: dict[str, Callable[..., float]] = {"maximum": max, "minimum": min}
_ARITHMETIC: dict[str, Callable[..., float]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg")},
    "div": operator.truediv,
    "exp": math.exp,
    "exp2": lambda power: 2.0**power,
    **_EXTREMES,
}
_FOLDS: dict[str, Callable[..., float]] = {"sum": sum, "amax": max, "amin": min}
_ATOMICS = {"atomic_add": _FOLDS["sum"], "atomic_max": _FOLDS["amax"], "atomic_min": _FOLDS["amin"]}
_PICKS = {*_EXTREMES, "amax", "amin", "atomic_max", "atomic_min"}
_FACTORS = {"mm": 0, "bmm": 0, "dot": 0, "addmm": 1, "baddbmm": 1}  # where the first stands among the arguments
_ACCUMULATORS = {"dot": 2, "addmm": 0, "baddbmm": 0}
_OPAQUE = {"inline_triton", "triton_kernel", "_while_loop"}
# Like pointwise operators, these keep a tile's elements apart, provided that their result still has its axis.
_APART = {"load", "full", "expand", "permute", "stack", "join", "split", "getitem", "_phi", "_inductor_lowering_extra"}
_APART |= {"mean", "var", "var_mean", "prod", "argmax", "argmin", "_reduce", "dot_scaled", *_FOLDS, *_FACTORS}
_APART |= {"_gelu_erf", "_gelu_tanh_approx", *_CASTS, *_COPIES}

_Numbers = Any  # a number, a dict from each element of the tile to a number, or a list of a loop's results


class DoubtError(Exception):
    """The result may depend on a block size, for the reason in the message."""


def doubts_about(bound: Any) -> dict[str, str]:
    """Returns each block size that cannot be turned on Helion's word alone, with the reason."""
    doubts = {}
    for index, spec in enumerate(bound.config_spec.block_sizes):
        try:
            _BlockSize(bound, spec.block_id).check()
        except DoubtError as doubt:
            doubts[element(BLOCKS, index)] = str(doubt)
        except Exception as error:  # a trace of a form that no rule foresaw
            doubts[element(BLOCKS, index)] = f"Helion's trace could not be read ({type(error).__name__})"
    return doubts


class _BlockSize:
    """One of a kernel's block sizes. `check` raises DoubtError unless the result is the same for any value of it."""

    def __init__(self, bound: Any, block_id: int) -> None:
        self._id, self._symbol = block_id, bound.env.block_sizes[block_id].var.node.expr
        self._body, self.trace = bound.host_function.body, bound.host_function.device_ir

    def check(self) -> None:
        self._check_source([node for statement in self._body for node in ast.walk(statement)])
        if any(self._is_read_as_number(node) for info in self.trace.graphs for node in info.graph.nodes):
            raise DoubtError("the kernel computes with this tile's size or bounds")
        loops = list(self._loops())
        if not loops:
            raise DoubtError("no loop over it was found")
        for graph, call in loops:
            has_extremes = any(name_of(node) in _PICKS for node in self._nodes_below(graph))
            for draw in range(_DRAWS_WITH_EXTREMES if has_extremes else _DRAWS):
                whole, cut = _LoopModel(self, call, draw), _LoopModel(self, call, draw)
                if not agree(whole.tiled(graph, _WHOLE), cut.tiled(graph, _CUT)):
                    raise DoubtError("what the loop carries from tile to tile depends on where the tiles end")
                if not agree(whole.effects(), cut.effects()):
                    raise DoubtError("what the kernel stores, or where it branches, depends on where the tiles end")
                whole.check_memory()

    def holds(self, size: Any) -> bool:
        return isinstance(size, torch.SymInt) and self._symbol in size.node.expr.free_symbols

    def axis_of(self, node: Any) -> int | None:
        """Returns where this tile stands in the shape of the node's result."""
        tensors = (one for one in tree_leaves(node.meta.get("val")) if isinstance(one, torch.Tensor))
        shape = next((tensor.shape for tensor in tensors if any(map(self.holds, tensor.shape))), ())
        axes = [axis for axis, size in enumerate(shape) if self.holds(size)]
        if len(axes) > 1 or any(shape[axis].node.expr != self._symbol for axis in axes):
            raise DoubtError("the kernel pairs up or regroups the elements of a tile")
        return next(iter(axes), None)

    def _check_source(self, nodes: Sequence[ast.AST]) -> None:
        uses = {node for node in nodes if self._is_typed(node, "BlockSizeType")}
        names = {node.id for node in uses if isinstance(node, ast.Name)}
        uses |= {node for node in nodes if isinstance(node, ast.Name) and node.id in names}
        if uses.difference(*map(_harmless_uses, nodes)):
            raise DoubtError(REGISTERED)
        for node in nodes:
            if isinstance(node, ast.Attribute) and node.attr != "index" and self._is_typed(node.value, "TileIndexType"):
                raise DoubtError(f"the kernel reads {ast.unparse(node)}")

    def _is_typed(self, node: ast.AST, kind: str) -> bool:
        found: Any = getattr(node, "_type_info", None)
        return type(found).__name__ == kind and found.block_id == self._id

    def _is_read_as_number(self, node: Any) -> bool:
        """A tile is traced as its size. As an index or as part of a shape, it stands in a list."""
        size = node.meta.get("val")
        if not self.holds(size):
            return False
        users = (user for user in node.users if name_of(user) != "tile_index")
        is_operand = any(one is node for user in users for one in (*user.args, *user.kwargs.values()))
        return is_operand or size.node.expr != self._symbol

    def _loops(self) -> Iterator[tuple[Any, Any]]:
        """Yields the body of each loop over this tile, and the node that runs it unless it is the grid."""
        for root, blocks in zip(self.trace.root_ids, self.trace.grid_block_ids, strict=True):
            if self._id in blocks:
                yield self.trace.graphs[root].graph, None
            for call in self._nodes_below(self.trace.graphs[root].graph):
                body = self.trace.graphs[call.args[0]] if name_of(call) in _LOOPS else None
                if body is not None and self._id in body.block_ids:
                    yield body.graph, call

    def _nodes_below(self, graph: Any) -> Iterator[Any]:
        for node in graph.nodes:
            yield node
            if name_of(node) in (*_LOOPS, "_if", "_while_loop"):
                for inner in (self.trace.graphs[one] for one in node.args if type(one) is int):
                    yield from self._nodes_below(inner.graph)


def _harmless_uses(statement: ast.AST) -> Sequence[ast.AST]:
    """A registered size may be given a name, and be passed to `hl.tile`."""
    match statement:
        case ast.Assign(targets=[ast.Name() as name], value=ast.Call() as call):
            return [name, call]
        case ast.For(iter=ast.Call(func=ast.Attribute(attr="tile"), keywords=keywords)):
            sizes = (one.value for one in keywords if one.arg == "block_size")
            return [item for one in sizes for item in (one.elts if isinstance(one, ast.List | ast.Tuple) else [one])]
    return []


class _LoopModel:
    """Works through one loop with one tiling. A draw is one choice of all that the model does not compute.

    A tensor is one number for each element along the tile, or just one number. Sums, products, extremes and
    exponentials are computed, which is enough to see through an online softmax. Anything else is a hash of its
    operands, so no threshold hides from it as it could from test data.
    """

    def __init__(self, block: _BlockSize, call: Any, draw: int) -> None:
        self._block, self._call, self._draw = block, call, draw
        self._length = 1 + draw % 2  # of each other loop within this one
        self._tile: Sequence[int] = ()
        self._trips: tuple[int, ...] = ()
        self._seen: dict[tuple[object, ...], list[float]] = {}
        self._updates: dict[tuple[object, ...], list[float]] = defaultdict(list)
        self._accesses: dict[int, list[tuple[str, object, set[object]]]] = defaultdict(list)

    def tiled(self, graph: Any, tiles: Iterable[Sequence[int]]) -> list[_Numbers]:
        """Returns what the loop carries out."""
        inputs = graph.find_nodes(op="placeholder")
        if any(self._block.axis_of(node) is not None for node in inputs):
            raise DoubtError("the loop carries a value for each place in the tile")
        state = [self._hash(node.name) for node in inputs]
        has_other_tiles = self._call and len(self._block.trace.graphs[self._call.args[0]].block_ids) > 1
        for self._tile in tiles:
            state, results = self._loop(graph, self._call, state, self._length if has_other_tiles else 1)
        return results

    def effects(self) -> dict[Any, list[float]]:
        """Returns what each element has stored or branched on, and the totals of atomics that all elements share."""
        return {**self._seen, **{key: [_ATOMICS[name_of(key[0])](parts)] for key, parts in self._updates.items()}}

    def check_memory(self) -> None:
        """Where the order of accesses matters, each element of the tile must keep to a slice of its own."""
        for accesses in self._accesses.values():
            names, kinds, slices = zip(*accesses, strict=True)
            if len(set(kinds)) > 1 and not set.intersection(*slices):
                raise DoubtError(f"one tile may read or overwrite what another stores in {names[0]}")

    def _loop(self, graph: Any, call: Any, state: list[_Numbers], trips: int) -> tuple[list[_Numbers], list[_Numbers]]:
        outer = self._trips
        for trip in range(trips):
            self._trips, state = (*outer, trip), list(state)
            results = self._run(graph, state)
            # Only the node that joins a result with its first value tells which input it replaces.
            for result in call.users if call else ():
                (first,) = (user.args[0] for user in result.users if name_of(user) == "_phi")
                (place,) = (place for place, one in enumerate(call.args[3]) if one is first)
                state[place] = results[result.args[1]]
        self._trips = outer
        return state, results

    def _run(self, graph: Any, inputs: Sequence[_Numbers]) -> list[_Numbers]:
        values = dict(zip(graph.find_nodes(op="placeholder"), inputs, strict=True))
        for node in graph.nodes:
            if node.op not in ("placeholder", "output"):
                values[node] = self._evaluate(node, *map_arg((node.args, node.kwargs), values.__getitem__))
        (output,) = graph.find_nodes(op="output")
        return [values[node] for node in output.args[0] or ()]

    def _evaluate(self, node: Any, given: Sequence[_Numbers], options: dict[str, _Numbers]) -> _Numbers:
        name, graphs = name_of(node), self._block.trace.graphs
        if name in ("_get_symnode", "sym_size"):
            return self._scalar(node.meta["val"])
        if name in _LOOPS:
            self._note_scalars(node, [*given[1:3], *given[4:]])
            return self._loop(graphs[given[0]].graph, node, given[3], self._length)[1]
        if name == "_if":
            self._note_scalars(node, given[:1])
            bodies = (graphs[one].graph for one in node.args[1:] if type(one) is int)
            inputs = (one for one in given[1:] if isinstance(one, list))
            return [given[0], *(value for pair in zip(bodies, inputs, strict=True) for value in self._run(*pair))]
        if name == "getitem" and name_of(node.args[0]) in _LOOPS:
            return given[0][given[1]]
        if name == "_phi" and any(name_of(one) in _LOOPS for one in node.args[1].all_input_nodes):
            return given[1]
        if name in ("load", "store", *_ATOMICS):
            self._access(node, given)
        elif name in _OPAQUE or (node.is_impure() and name != "_phi"):
            raise DoubtError(f"the loop holds {name.strip('_')}, whose effects are not followed")
        if name in ("store", *_ATOMICS):
            return None
        if name == "tile_index" and isinstance(given[0], dict):
            return given[0]
        operands = [value for value in _leaves([*given, *options.values()]) if isinstance(value, dict)]
        if self._block.axis_of(node) is None:
            return self._fold(node, given, options) if operands else self._compute(node, given, options)
        if not self._keeps_apart(node):
            raise DoubtError(f"the kernel applies {name.strip('_')} to a tile")
        return {one: self._compute(node, _at(given, one), _at_each(options, one)) for one in self._tile}

    def _scalar(self, number: Any) -> _Numbers:
        """Any integer may be another loop's index. A scale is taken to be positive, as in `amax(x) * scale`."""
        if self._block.holds(number):
            return {one: float(one) for one in self._tile}
        return abs(self._hash(str(number), self._trips if isinstance(number, torch.SymInt) else ()))

    def _compute(self, node: Any, given: Sequence[_Numbers], options: dict[str, _Numbers]) -> float:
        name = name_of(node)
        # Helion puts None in the place of a repeated operand.
        if name in _ARITHMETIC and not options and None not in given:
            pairs = zip(node.args, given, strict=True)
            return _ARITHMETIC[name](*(one if hasattr(arg, "op") else self._constant(one) for arg, one in pairs))
        if given and given[0] is not None and keeps_values(node):
            return float(given[0])
        return self._hash(str(node.target), _text([*given, *options.values()]))

    def _fold(self, node: Any, given: Sequence[_Numbers], options: dict[str, _Numbers]) -> float:
        name = name_of(node)
        if name in _FOLDS and isinstance(given[0], dict):
            return _FOLDS[name](given[0].values())
        if name in _FACTORS and not options:
            left, right = given[_FACTORS[name] :][:2]
            before = given[_ACCUMULATORS[name]] if name in _ACCUMULATORS else None
            return float(sum(left[one] * right[one] for one in self._tile) + (before or 0))
        raise DoubtError("what the kernel combines within a tile is not simply summed up, or kept as an extreme")

    def _keeps_apart(self, node: Any) -> bool:
        name, axis_of = name_of(node), self._block.axis_of
        if name in _RESHAPES:
            before, after = (math.prod(shape_of(one)[: axis_of(one)]) for one in (node.args[0], node))
            return axis_of(node.args[0]) is not None and before == after and has_one_tensor(node)
        if name == "_associative_scan":
            return bool(axis_of(node) != node.args[2] % len(shape_of(node)))
        return name in _APART or torch.Tag.pointwise in getattr(node.target, "tags", ())

    def _access(self, node: Any, given: Sequence[_Numbers]) -> None:
        name, (target, index) = name_of(node), node.args[:2]
        if name in _ATOMICS and node.users:
            raise DoubtError("the kernel uses the result of an atomic update")
        tensor = target.meta["val"]
        layout = str((len(index), tensor.dtype, tensor.stride(), tensor.storage_offset()))
        axes = (axis for axis, value in enumerate(given[1]) if self._is_own_slice(index[axis], value))
        slices: set[object] = {(layout, axis, _text(given[1][axis].values())) for axis in axes if None not in index}
        # Accesses of one kind may come in any order. A store that collides with itself races at any block size, unless
        # loops put its trips in order.
        kind = (node, self._trips[1:] if self._call else ()) if name == "store" else name
        self._accesses[tensor.untyped_storage()._cdata].append((target.args[0], kind, slices))
        if name in _ATOMICS and not any(isinstance(one, dict) for one in given[1]):
            self._updates[node, self._trips].append(given[2])
            self._note(node, given[1])
        elif name != "load":
            self._note(node, given[1:])

    def _is_own_slice(self, index: Any, value: _Numbers) -> bool:
        """Tells whether the index is the tile itself, with an offset at most."""
        if not isinstance(value, dict) or sum(size != 1 for size in shape_of(index)) > 1:
            return False
        offsets = [place - one for one, place in value.items()]
        return agree(min(offsets), max(offsets))

    def _note(self, node: Any, values: Sequence[_Numbers]) -> None:
        for one in self._tile:
            self._seen[node, self._trips, one] = [value for value in _leaves(_at(values, one)) if type(value) is float]

    def _note_scalars(self, node: Any, values: Sequence[_Numbers]) -> None:
        if any(isinstance(value, dict) for value in _leaves(values)):
            raise DoubtError("a tile decides as a whole where the kernel branches, or how long it loops")
        self._note(node, values)

    def _constant(self, number: float) -> float:
        """A very small or large one would be lost in rounding, or hide the rest."""
        return number if abs(number) in (0, 1) else math.copysign(self._hash(abs(number)), number)

    def _hash(self, *parts: object) -> float:
        """Returns a number between -1 and 1."""
        digest = hashlib.blake2b(repr((self._draw, parts)).encode(), digest_size=6).digest()
        return int.from_bytes(digest, "big", signed=True) / 2.0**47


def agree(one: Any, other: Any) -> bool:
    if isinstance(one, dict):
        return one.keys() == other.keys() and all(agree(one[key], other[key]) for key in one)
    if isinstance(one, list):
        return len(one) == len(other) and all(map(agree, one, other))
    return math.isclose(one, other, rel_tol=1e-9, abs_tol=1e-12)


def _at(value: _Numbers, one: int) -> _Numbers:
    """Returns the value for one element of the tile."""
    if isinstance(value, list | tuple):
        return [_at(item, one) for item in value]
    return value[one] if isinstance(value, dict) else value


def _at_each(options: dict[str, _Numbers], one: int) -> dict[str, _Numbers]:
    return {name: _at(value, one) for name, value in options.items()}


def _leaves(values: Iterable[_Numbers]) -> Iterator[_Numbers]:
    for value in values:
        parts = (value.start, value.stop, value.step) if isinstance(value, slice) else value
        yield from _leaves(parts) if isinstance(parts, list | tuple) else (value,)


def _text(values: Iterable[_Numbers]) -> str:
    """Numbers that differ only by rounding read the same."""
    return " ".join(f"{value:.9g}" if isinstance(value, float) else str(value) for value in _leaves(values))


def name_of(node: Any) -> str:
    """An operator's name is given without its overload."""
    name = str(getattr(node.target, "__name__", node.target)).partition(".")[0]
    # Helion traces `tile.index[:, None]` as a load too.
    is_subscript = name == "load" and hasattr(node.args[0], "op") and name_of(node.args[0]) != "_host_tensor"
    return "subscript" if is_subscript else name


def keeps_values(node: Any) -> bool:
    """Rounding to 16 bits or more counts as no change, just as summing in another order does."""
    name = name_of(node)
    if name in _CASTS:
        before, after = node.args[0].meta["val"].dtype, node.meta["val"].dtype
        return bool(after.itemsize > 1 and (after.is_floating_point or not before.is_floating_point))
    if name in _RESHAPES:
        before, after = ([size for size in shape_of(one) if size != 1] for one in (node.args[0], node))
        return bool(before == after) and has_one_tensor(node)
    return name in _COPIES


def has_one_tensor(node: Any) -> bool:
    return sum(isinstance(one.meta.get("val"), torch.Tensor) for one in node.all_input_nodes) == 1


def shape_of(node: Any) -> list[Any]:
    """Comparing torch's own symbols would make Helion specialize the kernel, so their expressions are given."""
    tensor = tree_leaves(node.meta["val"])[0]
    return [size.node.expr if isinstance(size, torch.SymInt) else size for size in getattr(tensor, "shape", ())]
