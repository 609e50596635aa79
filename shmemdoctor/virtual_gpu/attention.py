"""Stands in for the fused attention of a GPU: chooses its backend for fake CUDA tensors, and computes its operators.

The backends are not Triton's. The choice only shapes the small kernels that `torch.compile` generates around them.
"""

from typing import Any

import torch

from shmemdoctor.system.monkeypatches import Monkeypatches

OPERATORS = {f"_scaled_dot_product_{backend}_attention" for backend in ("flash", "efficient", "cudnn")}
HOOKS = ("torch:ops.aten.scaled_dot_product_attention.default._op_dk", "torch._ops:OpOverload.py_impl")
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
_MASK_ALIGNMENT = 8
aten = torch.ops.aten


def choose_backends_in_python(patches: Monkeypatches) -> None:
    """C++ would ask the driver."""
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
    backend = _backend(query, key, value, mask, is_causal)
    if mask is not None and mask.dtype == torch.bool:
        mask = torch.where(mask, 0.0, torch.scalar_tensor(float("-inf"), dtype=query.dtype, device=mask.device))
    wants_gradient = torch.is_grad_enabled() and any(one.requires_grad for one in inputs)
    if backend == "flash":
        return aten._scaled_dot_product_flash_attention(*inputs, dropout_p, is_causal, scale=scale)[0]
    if backend == "math":
        options = {"scale": scale, "enable_gqa": enable_gqa}
        return aten._scaled_dot_product_attention_math(*inputs, mask, dropout_p, is_causal, **options)[0]
    if backend == "efficient" and mask is not None:
        mask = _aligned(mask).expand(*query.shape[:3], key.shape[2])
    fused = getattr(aten, f"_scaled_dot_product_{backend}_attention")
    return fused(*inputs, mask, wants_gradient, dropout_p, is_causal, scale=scale)[0]


def _backend(query: Any, key: Any, value: Any, mask: Any, is_causal: bool) -> str:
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


def _aligned(mask: Any) -> Any:
    if mask.stride(-1) == 1 and all(stride % _MASK_ALIGNMENT == 0 for stride in mask.stride()[:-1]):
        return mask
    width = mask.shape[-1]
    return torch.nn.functional.pad(mask, (0, _MASK_ALIGNMENT - width % _MASK_ALIGNMENT))[..., :width]


def fill(results: Any, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Computes one of the OPERATORS. It writes the output and the log of each row's sum into blank results."""
    given = dict(zip((one.name for one in func._schema.arguments), args, strict=False)) | kwargs
    if given.get("dropout_p"):
        raise NotImplementedError
    query, key, value = (given[name].float() for name in ("query", "key", "value"))
    key, value = (one.repeat_interleave(query.shape[1] // one.shape[1], 1) for one in (key, value))
    scores = query @ key.mT * (query.shape[-1] ** -0.5 if given.get("scale") is None else given["scale"])
    if given.get("attn_bias") is not None:
        scores += given["attn_bias"]
    rows, columns = scores.shape[-2:]
    if given.get("is_causal"):
        shift = columns - rows if "flash" in func.name() else 0  # it alone aligns the mask with the last row
        scores.masked_fill_(torch.ones(rows, columns, dtype=torch.bool).triu(shift + 1), -torch.inf)
    results[0].copy_(scores.softmax(-1).nan_to_num() @ value)
    if results[1] is not None and results[1].numel():
        results[1].flatten(2)[..., :rows] = scores.logsumexp(-1)
    return results
