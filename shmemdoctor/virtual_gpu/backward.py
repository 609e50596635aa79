"""Differentiates a traced graph in Python, in the order of torch's engine, which would ask the driver for streams."""

import contextlib
import heapq
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import GradientEdge, get_gradient_edge
from torch.fx import traceback

from shmemdoctor.system.monkeypatches import Monkeypatches
from shmemdoctor.tensors import marks

HOOKS = (
    "torch.autograd:Variable._execution_engine.run_backward",
    "torch.autograd.function:BackwardCFunction._input_metadata",
    "torch.autograd.function:BackwardCFunction._sequence_nr",
    "torch.fx.traceback:set_grad_fn_seq_nr",
    "torch.fx.traceback:set_stack_trace",
)
_Edge = tuple[Any, int]
_TENSOR_HOOKS = "virtual_hooks"


def install(patches: Monkeypatches) -> None:
    patches.wrap(torch.autograd.Variable._execution_engine, "run_backward", _run_backward)
    patches.wrap(torch._subclasses.functional_tensor.FunctionalTensor, "register_hook", _note_hook)
    patches.wrap(torch.autograd.function.FunctionCtx, "set_materialize_grads", _note_choice)


def _run_backward(run: Any, *args: Any, **kwargs: Any) -> Any:
    return _gradients(*args, **kwargs) if marks.thread.compiling else run(*args, **kwargs)


def _note_hook(register: Any, tensor: Any, hook: Any) -> Any:
    """Python cannot read back a node's hooks, nor the next choice."""
    node, slot = _edge(tensor)
    node.metadata.setdefault(_TENSOR_HOOKS, []).append((slot, hook))
    return register(tensor, hook)


def _note_choice(choose: Any, node: Any, value: bool) -> None:
    node._virtual_wants_zeros = value
    choose(node, value)


def _gradients(
    outputs: Sequence[Any],
    given: Sequence[Any],
    keep_graph: bool,
    create_graph: bool,
    inputs: Sequence[Any],
    allow_unreachable: bool,
    accumulate_grad: bool,
) -> tuple[Any, ...]:
    """This takes the arguments of the engine's `run_backward`."""
    if accumulate_grad:
        raise NotImplementedError("backward() is not traced on the virtual GPU")
    roots, wanted = [_edge(one) for one in outputs], [_edge(one) for one in inputs]
    needed = _leading_to([node for node, _ in roots], {node for node, _ in wanted})
    waiting = Counter(child for node in needed for child, _ in node.next_functions if child in needed)
    sums: defaultdict[Any, dict[int, Any]] = defaultdict(dict)
    with torch.set_grad_enabled(create_graph):
        _add(sums, roots, given, needed)
        ready = [_ranked(node) for node in needed if not waiting[node]]
        heapq.heapify(ready)
        while ready:
            node = heapq.heappop(ready)[-1]
            _run_hooks(node, sums[node])
            if children := [child for child, _ in node.next_functions if child in needed]:
                with _attributed_to(node):
                    results = _apply(node, sums[node])
                _add(sums, node.next_functions, results, needed)
            for child in children:
                waiting[child] -= 1
                if not waiting[child]:
                    heapq.heappush(ready, _ranked(child))
    found = tuple(sums[node].get(slot) for node, slot in wanted)
    if not allow_unreachable and any(one is None for one in found):
        raise RuntimeError("One of the differentiated Tensors appears to not have been used in the graph")
    return found


def _edge(value: Any) -> _Edge:
    edge = value if isinstance(value, GradientEdge) else get_gradient_edge(value)
    return edge.node, edge.output_nr


def _ranked(node: Any) -> tuple[int, int, Any]:
    return -node._sequence_nr(), id(node), node


def _leading_to(roots: Sequence[Any], targets: set[Any]) -> set[Any]:
    parents: dict[Any, list[Any]] = {root: [] for root in roots}
    pending = list(parents)
    while pending:
        node = pending.pop()
        for child in (child for child, _ in node.next_functions if child is not None):
            pending += [] if child in parents else [child]
            parents.setdefault(child, []).append(node)
    needed: set[Any] = set()
    pending = [target for target in targets if target in parents]
    while pending:
        if (node := pending.pop()) not in needed:
            needed.add(node)
            pending += parents[node]
    return needed


def _run_hooks(node: Any, received: dict[int, Any]) -> None:
    for slot, hook in node.metadata.get(_TENSOR_HOOKS, ()):
        if slot in received and (changed := hook(received[slot])) is not None:
            received[slot] = changed


def _apply(node: Any, received: dict[int, Any]) -> Sequence[Any]:
    """Returns one gradient for each of the node's edges."""
    layouts = node._input_metadata
    given = [received.get(slot) for slot in range(len(layouts))]
    if not isinstance(node, BackwardCFunction):
        return _as_tuple(node(*given))
    if getattr(node, "_virtual_wants_zeros", True):
        device = next((one.device for one in received.values()), "cuda")
        zeros = (
            None if one is not None else torch.zeros(like.shape, dtype=like.dtype, device=device)
            for one, like in zip(given, layouts, strict=True)
        )
        given = [zero if one is None else one for one, zero in zip(given, zeros, strict=True)]
    returned = _as_tuple(node.apply(*given))
    results = iter([one for one, is_needed in zip(returned, node.needs_input_grad, strict=False) if is_needed])
    return [None if child is None else next(results) for child, _ in node.next_functions]


def _as_tuple(results: Any) -> tuple[Any, ...]:
    return results if isinstance(results, tuple) else (results,)


def _add(sums: dict[Any, dict[int, Any]], edges: Sequence[_Edge], results: Sequence[Any], needed: set[Any]) -> None:
    """All are shaped like what they belong to before any is added, as in the engine."""
    pairs = ((edge, one) for edge, one in zip(edges, results, strict=True) if edge[0] in needed and one is not None)
    for (node, slot), one in [(edge, _shaped(one, edge[0]._input_metadata[edge[1]])) for edge, one in pairs]:
        sums[node][slot] = sums[node][slot] + one if slot in sums[node] else one


def _shaped(gradient: Any, layout: Any) -> Any:
    from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

    if not statically_known_true(sym_eq(tuple(gradient.shape), tuple(layout.shape))):
        gradient = gradient.sum_to_size(layout.shape)
    return gradient if gradient.dtype == layout.dtype else gradient.to(layout.dtype)


@contextlib.contextmanager
def _attributed_to(node: Any) -> Iterator[None]:
    """Gives the traced operators the forward's lines, as the hooks of AOTAutograd do in the engine."""
    traceback.set_stack_trace(node.metadata.get("traceback_", []))
    traceback.set_grad_fn_seq_nr(node._sequence_nr())
    try:
        yield
    finally:
        traceback.reset_grad_fn_seq_nr()
