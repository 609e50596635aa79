"""Reads single nodes of Helion's trace."""

from typing import Any

import torch
from torch.utils._pytree import tree_leaves

LOOPS = {"_for_loop", "_for_loop_step"}
CASTS = {"convert_element_type", "_to_copy"}
RESHAPES = {"view", "reshape", "_unsafe_view", "subscript", "squeeze", "unsqueeze"}
COPIES = {"_new_var", "_mask_to", "clone", "alias"}


class DoubtError(Exception):
    """Its message is the reason."""


def name_of(node: Any) -> str:
    """An operator's name is given without its overload."""
    name = str(getattr(node.target, "__name__", node.target)).partition(".")[0]
    # Helion traces `tile.index[:, None]` as a load too.
    is_subscript = name == "load" and hasattr(node.args[0], "op") and name_of(node.args[0]) != "_host_tensor"
    return "subscript" if is_subscript else name


def keeps_values(node: Any) -> bool:
    """Rounding to 16 bits or more counts as no change, just as summing in another order does."""
    name = name_of(node)
    if name in CASTS:
        before, after = node.args[0].meta["val"].dtype, node.meta["val"].dtype
        return bool(after.itemsize > 1 and (after.is_floating_point or not before.is_floating_point))
    if name in RESHAPES:
        before, after = ([size for size in shape_of(one) if size != 1] for one in (node.args[0], node))
        return bool(before == after) and has_one_tensor(node)
    return name in COPIES


def has_one_tensor(node: Any) -> bool:
    return sum(isinstance(one.meta.get("val"), torch.Tensor) for one in node.all_input_nodes) == 1


def shape_of(node: Any) -> list[Any]:
    """Comparing torch's own symbols would make Helion specialize the kernel, so their expressions are given."""
    tensor = tree_leaves(node.meta["val"])[0]
    return [size.node.expr if isinstance(size, torch.SymInt) else size for size in getattr(tensor, "shape", ())]
