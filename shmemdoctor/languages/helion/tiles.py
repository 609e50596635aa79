"""Reads Helion's trace of a kernel, to find the block sizes on which its result may depend.

Helion derives the grid and the masks from the block sizes, and its autotuner turns them freely. But a kernel can also
compute with its tiles' bounds, or keep one result for each tile, and then another size gives another answer.
"""

import ast
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from shmemdoctor.languages.helion.configs import BLOCKS, element

_CONTROL = {"_for_loop", "_for_loop_step", "_if", "_while_loop"}
_OPAQUE = {"inline_triton", "triton_kernel"}
_REORDERS = ("scan", "cum", "sort", "topk", "flip", "roll", "gather", "tril", "triu")
_NO_VALUES = {"store", "sym_size", "new_zeros", "new_ones", "new_full", "new_empty", *_CONTROL}
_ACCUMULATES = {"addmm", "baddbmm"}
_FOLDS = {"sum": "add", "mm": "add", "bmm": "add", "dot": "add", "amax": "maximum", "amin": "minimum"}
_PASSES_ON = {"convert_element_type", "_to_copy", "view", "squeeze", "unsqueeze", "subscript", "mul", "_mask_to"}


def doubts_about(bound: Any) -> dict[str, str]:
    """Returns each block size that cannot be turned on Helion's word alone, with the reason."""
    doubts = {}
    for index, spec in enumerate(bound.config_spec.block_sizes):
        name = element(BLOCKS, index)
        try:
            reason = next(_Block(bound, spec.block_id).doubts(), None)
        except Exception as error:  # a trace of a form that no rule foresaw
            reason = f"Helion's trace could not be read ({type(error).__name__})"
        if reason:
            doubts[name] = reason
    return doubts


class _Block:
    def __init__(self, bound: Any, block_id: int) -> None:
        self._id, self._symbol = block_id, bound.env.block_sizes[block_id].var.node.expr
        self._body, self._trace = bound.host_function.body, bound.host_function.device_ir

    def doubts(self) -> Iterator[str]:
        for node in (node for statement in self._body for node in ast.walk(statement)):
            if self._is_typed(node, "BlockSizeType"):
                yield "it comes from hl.register_block_size, so the kernel may size its buffers by it"
            if isinstance(node, ast.Attribute) and node.attr != "index" and self._is_typed(node.value, "TileIndexType"):
                yield f"the kernel reads {ast.unparse(node)}"
        nodes = (node for info in self._trace.graphs for node in info.graph.nodes)
        if any(map(self._is_read_as_number, nodes)):
            yield "the kernel computes with this tile's size or bounds"
        roots = zip(self._trace.root_ids, self._trace.grid_block_ids, strict=True)
        grids = [self._trace.graphs[root] for root, blocks in roots if self._id in blocks]
        loops = [info for info in self._trace.graphs if self._id in getattr(info, "block_ids", ())]
        if not (grids or loops):
            yield "no loop over it was found"
        for info in (*grids, *loops):
            yield from self._doubts_in_loop(info.graph)

    def _doubts_in_loop(self, graph: Any) -> Iterator[str]:
        nodes = list(self._nodes_below(graph))
        names = set(map(_name_of, nodes))
        mixing = list(filter(self._mixes, nodes))
        carries = any(node.all_input_nodes for node in graph.find_nodes(op="output"))
        if any(name.startswith("atomic_") for name in names):
            yield "each tile makes an atomic update"
        if names & _OPAQUE:
            yield "the loop holds Triton code of its own"
        if "store" in names and (mixing or carries):
            yield "the kernel stores what it has combined within a tile, or carried from one to the next"
        if not all(map(_is_folded, mixing)):
            yield "what the kernel combines within a tile is not simply summed up, or kept as an extreme"

    def _nodes_below(self, graph: Any) -> Iterator[Any]:
        for node in graph.nodes:
            yield node
            if _name_of(node) in _CONTROL:
                for inner in (self._trace.graphs[one] for one in node.args if type(one) is int):
                    yield from self._nodes_below(inner.graph)

    def _is_typed(self, node: ast.AST, kind: str) -> bool:
        found: Any = getattr(node, "_type_info", None)
        return type(found).__name__ == kind and found.block_id == self._id

    def _is_read_as_number(self, node: Any) -> bool:
        """A tile is traced as its size. As an index or as part of a shape, it stands in a list."""
        if not self._holds(size := node.meta.get("val")):
            return False
        users = (user for user in node.users if _name_of(user) != "tile_index")
        is_operand = any(one is node for user in users for one in (*user.args, *user.kwargs.values()))
        return is_operand or size.node.expr != self._symbol

    def _mixes(self, node: Any) -> bool:
        """Tells whether the node combines or reorders the elements along this tile."""
        name = _name_of(node)
        if node.op != "call_function" or name in _NO_VALUES or name == "getitem":
            return False
        axes = max(map(self._axes, node.all_input_nodes), default=0)
        return axes > self._axes(node) or (axes > 0 and any(word in name for word in _REORDERS))

    def _axes(self, node: Any) -> int:
        tensors = (one for one in tree_leaves(node.meta.get("val")) if isinstance(one, torch.Tensor))
        return max((sum(map(self._holds, tensor.shape)) for tensor in tensors), default=0)

    def _holds(self, size: Any) -> bool:
        return isinstance(size, torch.SymInt) and self._symbol in size.node.expr.free_symbols


def _is_folded(node: Any) -> bool:
    """Tells whether a tile's part goes into a running total of the same kind, which any tiling gives alike."""
    name = _name_of(node)
    if name in _ACCUMULATES or (name == "dot" and node.args[2] is not None):
        return _only_reaches(node, "output")
    return name in _FOLDS and _only_reaches(node, _FOLDS[name])


def _only_reaches(node: Any, goal: str) -> bool:
    return all(
        (name := _name_of(user)) in (goal, "sym_size")
        or (name in (*_PASSES_ON, "_new_var") and _only_reaches(user, goal))
        or (goal == "output" and name in (*_ACCUMULATES, "dot") and _only_reaches(user, goal))
        for user in node.users
    )


def _name_of(node: Any) -> str:
    """An operator's name is given without its overload."""
    return str(getattr(node.target, "__name__", node.target)).partition(".")[0]
