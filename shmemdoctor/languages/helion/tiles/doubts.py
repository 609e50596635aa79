"""Reads Helion's trace of a kernel, to find the block sizes that cannot be turned on Helion's word alone.

Helion derives the grid and the masks from the block sizes, and its autotuner turns them freely. But nothing stops a
kernel from depending on where its tiles end. So each loop is worked through on a model, once as a single tile and once
cut in two, and both must store and carry out the same.
"""

import ast
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from shmemdoctor.languages.helion.configs import BLOCKS, element
from shmemdoctor.languages.helion.tiles.model import PICKS, Model, agree
from shmemdoctor.languages.helion.tiles.nodes import LOOPS, DoubtError, name_of

REGISTERED = "it comes from hl.register_block_size, so the kernel may size its buffers by it"
_WHOLE, _CUT = [(0, 1, 2)], [(0,), (1, 2)]
_DRAWS, _DRAWS_WITH_EXTREMES = 2, 64  # which operand is the extreme differs from draw to draw


def doubts_about(bound: Any) -> dict[str, str]:
    """Returns each block size that cannot be turned on Helion's word alone, with the reason."""
    doubts = {}
    for index, spec in enumerate(bound.config_spec.block_sizes):
        try:
            Block(bound, spec.block_id).check()
        except DoubtError as doubt:
            doubts[element(BLOCKS, index)] = str(doubt)
        except Exception as error:  # a trace of a form that no rule foresaw
            doubts[element(BLOCKS, index)] = f"Helion's trace could not be read ({type(error).__name__})"
    return doubts


class Block:
    def __init__(self, bound: Any, block_id: int) -> None:
        self._id, self._symbol = block_id, bound.env.block_sizes[block_id].var.node.expr
        self._body, self.trace = bound.host_function.body, bound.host_function.device_ir

    def check(self) -> None:
        self._check_source([node for statement in self._body for node in ast.walk(statement)])
        if any(self._is_read_as_number(node) for info in self.trace.graphs for node in info.graph.nodes):
            raise DoubtError("the kernel computes with this tile's size or bounds")
        if not (loops := list(self._loops())):
            raise DoubtError("no loop over it was found")
        for graph, call in loops:
            has_extremes = any(name_of(node) in PICKS for node in self._nodes_below(graph))
            for draw in range(_DRAWS_WITH_EXTREMES if has_extremes else _DRAWS):
                whole, cut = Model(self, call, draw), Model(self, call, draw)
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
        if not self.holds(size := node.meta.get("val")):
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
                if name_of(call) in LOOPS and self._id in (info := self.trace.graphs[call.args[0]]).block_ids:
                    yield info.graph, call

    def _nodes_below(self, graph: Any) -> Iterator[Any]:
        for node in graph.nodes:
            yield node
            if name_of(node) in (*LOOPS, "_if", "_while_loop"):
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
