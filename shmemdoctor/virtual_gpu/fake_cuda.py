"""Makes fake CUDA tensors of virtual ones, and lets torch trace and differentiate them with no driver.

Torch's autograd engine would ask the driver for streams, so a traced graph is differentiated here, in the same order.
"""

import contextlib
import ctypes
import dataclasses
import heapq
import os
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import GradientEdge, get_gradient_edge
from torch.fx import traceback
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from shmemdoctor.system.monkeypatches import Monkeypatches
from shmemdoctor.tensors import marks
from shmemdoctor.tensors.torch_internals import TorchHooks

_GUARDS = "_ZN3c104impl26device_guard_impl_registryE"  # one pointer for each type of device
_CPU, _CUDA = 0, 1
_FAKES, _FUNCTIONAL = "torch._subclasses.fake_tensor", "torch._subclasses.functional_tensor:FunctionalTensor"
_TENSOR_HOOKS = "virtual_hooks"
_Edge = tuple[Any, int]
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
_MASK_ALIGNMENT = 8
aten = torch.ops.aten


def hooks() -> TorchHooks:
    wrapped: dict[str, Callable[..., Any]] = {
        f"{_FAKES}:FakeTensor.to": _to,
        f"{_FAKES}:FakeTensor.cuda": _cuda,
        f"{_FUNCTIONAL}.to": _to,
        f"{_FUNCTIONAL}.cuda": _cuda,
        f"{_FUNCTIONAL}.register_hook": _note_hook,
        "torch.fx.experimental.proxy_tensor:unset_fake_temporarily": _folding_on_host,
        "torch.autograd:Variable._execution_engine.run_backward": _run_backward,
        "torch.autograd.function:FunctionCtx.set_materialize_grads": _note_choice,
    }
    replaced = {f"{_FAKES}:init_gpu_context": lambda _: None, f"{_FAKES}:FakeTensorMode.avoid_device_init": True}
    only_used = (
        "torch._subclasses.meta_utils:MetaTensorDescriber.describe_tensor",
        "torch.autograd.function:BackwardCFunction._input_metadata",
        "torch.autograd.function:BackwardCFunction._sequence_nr",
        "torch.fx.traceback:set_grad_fn_seq_nr",
        "torch.fx.traceback:set_stack_trace",
        "torch:ops.aten.scaled_dot_product_attention.default._op_dk",
        "torch._ops:OpOverload.py_impl",
    )
    return TorchHooks(wrapped, replaced, only_used)


def allow_fake_cuda(patches: Monkeypatches) -> str | None:
    """Returns why that cannot be done with this torch, if it cannot."""
    try:
        library = ctypes.CDLL(os.path.join(os.path.dirname(torch.__file__), "lib", "libc10.so"))
        guards = (ctypes.c_void_p * 2).in_dll(library, _GUARDS)
    except (OSError, ValueError):
        return f"torch {torch.__version__} does not export its device guards"
    # Autograd asks a device's guard for the current stream. The CPU's guard answers without doing anything.
    patches.callback(guards.__setitem__, _CUDA, guards[_CUDA])
    guards[_CUDA] = guards[_CPU]
    hooks().apply(patches)
    _choose_attention_in_python(patches)
    if failure := _failure_of_trial():
        return f"autograd refuses a fake CUDA tensor ({failure})"
    patches.wrap(torch._subclasses.meta_utils.MetaTensorDescriber, "describe_tensor", _describe)
    return None


def _failure_of_trial() -> str | None:
    try:
        with torch.inference_mode(False), torch.enable_grad(), torch._subclasses.FakeTensorMode():
            weight = torch.ones(2, 3, device=_numbered("cuda"), requires_grad=True)
            (gradient,) = torch.autograd.grad((weight[0].to("cuda") * weight).sum(), weight)
            return None if (gradient.device, gradient.shape) == (weight.device, weight.shape) else "it moves to the CPU"
    except Exception as error:
        return f"{type(error).__name__}: {error}"[:200]


def _describe(describe: Any, describer: Any, tensor: Any, **options: Any) -> Any:
    found = describe(describer, tensor, **options)
    place = marks.place_of(tensor) if marks.thread.compiling else None
    return found if place is None else dataclasses.replace(found, device=torch.device("cuda", place))


class _OnHost(TorchDispatchMode):  # type: ignore[misc]
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = tree_map_only(torch.device, lambda _: torch.device("cpu"), (args, kwargs or {}))
        return func(*args, **kwargs)


@contextlib.contextmanager
def _folding_on_host(unset: Any) -> Iterator[None]:
    """The tracer follows the value of a constant, and would really move it to the GPU."""
    with unset(), _OnHost():
        yield


def _to(to: Any, tensor: Any, *args: Any, **kwargs: Any) -> Any:
    """C++ would ask the device's guard for the current device, and be told that it is the CPU."""
    return to(tensor, *map(_numbered, args), **{name: _numbered(value) for name, value in kwargs.items()})


def _cuda(cuda: Any, tensor: Any, device: Any = None, *args: Any, **kwargs: Any) -> Any:
    return cuda(tensor, _numbered("cuda" if device is None else device), *args, **kwargs)


def _numbered(value: Any) -> Any:
    is_bare = isinstance(value, (str, torch.device)) and str(value) == "cuda"
    return torch.device("cuda", marks.thread.device) if is_bare else value


def _run_backward(run: Any, *args: Any, **kwargs: Any) -> Any:
    return _gradients(*args, **kwargs) if marks.thread.compiling else run(*args, **kwargs)


def _note_hook(register: Any, tensor: Any, hook: Any) -> Any:
    """Python cannot read back a node's hooks, nor whether it wants zeros for missing gradients."""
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
    """Does what the engine's `run_backward` does, and takes its arguments."""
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
            if child not in parents:
                pending.append(child)
            parents.setdefault(child, []).append(node)
    needed: set[Any] = set()
    pending = [target for target in targets if target in parents]
    while pending:
        node = pending.pop()
        if node not in needed:
            needed.add(node)
            pending += parents[node]
    return needed


def _run_hooks(node: Any, received: dict[int, Any]) -> None:
    for slot, hook in node.metadata.get(_TENSOR_HOOKS, ()):
        changed = hook(received[slot]) if slot in received else None
        if changed is not None:
            received[slot] = changed


def _apply(node: Any, received: dict[int, Any]) -> Sequence[Any]:
    """Returns one gradient for each of the node's edges."""
    layouts = node._input_metadata
    given = [received.get(slot) for slot in range(len(layouts))]
    if not isinstance(node, BackwardCFunction):
        return _as_tuple(node(*given))
    if getattr(node, "_virtual_wants_zeros", True):
        device = next((one.device for one in received.values()), "cuda")
        for slot, layout in enumerate(layouts):
            if given[slot] is None:
                given[slot] = torch.zeros(layout.shape, dtype=layout.dtype, device=device)
    returned = _as_tuple(node.apply(*given))
    results = iter([one for one, is_needed in zip(returned, node.needs_input_grad, strict=False) if is_needed])
    return [None if child is None else next(results) for child, _ in node.next_functions]


def _as_tuple(results: Any) -> tuple[Any, ...]:
    return results if isinstance(results, tuple) else (results,)


def _add(sums: dict[Any, dict[int, Any]], edges: Sequence[_Edge], results: Sequence[Any], needed: set[Any]) -> None:
    """All gradients are shaped like what they belong to before any is added, as in the engine."""
    pairs = ((edge, one) for edge, one in zip(edges, results, strict=True) if edge[0] in needed and one is not None)
    shaped = [(node, slot, _shaped(one, node._input_metadata[slot])) for (node, slot), one in pairs]
    for node, slot, one in shaped:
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


def _choose_attention_in_python(patches: Monkeypatches) -> None:
    """C++ would ask the driver for the backend. That only shapes the small kernels that are generated around it."""
    operator = aten.scaled_dot_product_attention.default
    patches.callback(operator.py_kernels.pop, _COMPOSITE)
    operator.py_kernels.pop(_COMPOSITE, None)
    operator.py_impl(_COMPOSITE)(_attend)


def _attend(
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    inputs, mask = (query, key, value), attn_mask
    with torch._C.DisableTorchFunction():
        is_fake = query.is_cuda
    if not is_fake:
        composite = aten.scaled_dot_product_attention.default._op_dk
        return composite(_COMPOSITE, *inputs, mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa)
    backend = _attention_backend(query, key, value, mask, is_causal)
    if mask is not None and mask.dtype == torch.bool:
        mask = torch.where(mask, 0.0, torch.scalar_tensor(float("-inf"), dtype=query.dtype, device=mask.device))
    wants_gradient = torch.is_grad_enabled() and any(one.requires_grad for one in inputs)
    if backend == "flash":
        return aten._scaled_dot_product_flash_attention(*inputs, dropout_p, is_causal, scale=scale)[0]
    if backend == "math":
        options = {"scale": scale, "enable_gqa": enable_gqa}
        return aten._scaled_dot_product_attention_math(*inputs, mask, dropout_p, is_causal, **options)[0]
    if backend == "efficient" and mask is not None:
        mask = _aligned_mask(mask).expand(*query.shape[:3], key.shape[2])
    fused = getattr(aten, f"_scaled_dot_product_{backend}_attention")
    return fused(*inputs, mask, wants_gradient, dropout_p, is_causal, scale=scale)[0]


def _attention_backend(query: Any, key: Any, value: Any, mask: Any, is_causal: bool) -> str:
    major, allowed = torch.cuda.get_device_capability()[0], torch.backends.cuda
    if any(one.dim() != 4 or one.stride(-1) != 1 or one.shape[0] != query.shape[0] for one in (query, key, value)):
        return "math"
    if mask is not None and mask.stride(-1) != 1:
        return "math"
    widths = query.shape[-1], value.shape[-1]
    is_half, is_new = query.element_size() == 2, major >= 8
    is_aligned = all(width * query.element_size() % 16 == 0 for width in widths)
    prefers_cudnn = major in (9, 10) and torch.__version__ >= "2.9.0a0" and not torch.version.hip
    is_plain = mask is None and widths[0] == widths[1] and (not is_causal or query.shape[2] == key.shape[2])
    has_dtype = query.dtype in (torch.float32, torch.float16) or (is_new and query.dtype == torch.bfloat16)
    usable = {
        "cudnn": allowed.cudnn_sdp_enabled() and is_half and prefers_cudnn and max(widths) <= 128,
        "flash": allowed.flash_sdp_enabled() and is_half and is_new and is_plain and widths[0] <= 256,
        "efficient": allowed.mem_efficient_sdp_enabled() and query.shape[1] == key.shape[1] and has_dtype,
    }
    return next((name for name, is_usable in usable.items() if is_usable and is_aligned), "math")


def _aligned_mask(mask: Any) -> Any:
    if mask.stride(-1) == 1 and all(stride % _MASK_ALIGNMENT == 0 for stride in mask.stride()[:-1]):
        return mask
    width = mask.shape[-1]
    return torch.nn.functional.pad(mask, (0, _MASK_ALIGNMENT - width % _MASK_ALIGNMENT))[..., :width]
