"""Makes fake CUDA tensors of virtual ones, and lets torch's C++ work on them with no driver.

Chooses the backend of `scaled_dot_product_attention` for fake CUDA tensors, where C++ would ask the driver.

The backends are not Triton's. The choice only shapes the small kernels that Inductor generates around them.

Computes the fused attention operators that generated code calls, which torch has only for a GPU.
"""

import contextlib
import ctypes
import dataclasses
import os
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from shmemdoctor.system.monkeypatches import Monkeypatches
from shmemdoctor.tensors import marks
from shmemdoctor.virtual_gpu import backward

ATTENTION_HOOKS = ("torch:ops.aten.scaled_dot_product_attention.default._op_dk", "torch._ops:OpOverload.py_impl")
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
_MASK_ALIGNMENT = 8
aten = torch.ops.aten


def install_attention(patches: Monkeypatches) -> None:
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
    major, allowed, inputs = torch.cuda.get_device_capability()[0], torch.backends.cuda, (query, key, value)
    if any(one.dim() != 4 or one.stride(-1) != 1 or one.shape[0] != query.shape[0] for one in inputs):
        return "math"
    if mask is not None and mask.stride(-1) != 1:
        return "math"
    widths = query.shape[-1], value.shape[-1]
    is_half, is_new = query.element_size() == 2, major >= 8
    is_aligned = all(width * query.element_size() % 16 == 0 for width in widths)
    prefers_cudnn = major in (9, 10) and torch.__version__ >= "2.9.0a0" and not torch.version.hip
    is_plain = mask is None and widths[0] == widths[1] and (not is_causal or query.shape[2] == key.shape[2])
    usable = {
        "cudnn": allowed.cudnn_sdp_enabled() and is_half and prefers_cudnn and max(widths) <= 128,
        "flash": allowed.flash_sdp_enabled() and is_half and is_new and is_plain and widths[0] <= 256,
        "efficient": allowed.mem_efficient_sdp_enabled()
        and query.shape[1] == key.shape[1]
        and query.dtype in (torch.float32, torch.float16, *([torch.bfloat16] if is_new else [])),
    }
    return next((name for name, is_usable in usable.items() if is_usable and is_aligned), "math")


def _aligned(mask: Any) -> Any:
    if mask.stride(-1) == 1 and all(stride % _MASK_ALIGNMENT == 0 for stride in mask.stride()[:-1]):
        return mask
    width = mask.shape[-1]
    return torch.nn.functional.pad(mask, (0, _MASK_ALIGNMENT - width % _MASK_ALIGNMENT))[..., :width]


HOOKS = (
    "torch._subclasses.meta_utils:MetaTensorDescriber.describe_tensor",
    "torch._subclasses.fake_tensor:FakeTensorMode.avoid_device_init",
    "torch._subclasses.fake_tensor:init_gpu_context",
    "torch._subclasses.functional_tensor:FunctionalTensor",
    "torch.fx.experimental.proxy_tensor:unset_fake_temporarily",
    *ATTENTION_HOOKS,
    *backward.HOOKS,
)
_GUARDS = "_ZN3c104impl26device_guard_impl_registryE"  # one pointer for each type of device
_CPU, _CUDA = 0, 1


def install(patches: Monkeypatches) -> str | None:
    """Returns why that cannot be done with this torch, if it cannot."""
    try:
        library = ctypes.CDLL(os.path.join(os.path.dirname(torch.__file__), "lib", "libc10.so"))
        guards = (ctypes.c_void_p * 2).in_dll(library, _GUARDS)
    except (OSError, ValueError):
        return f"torch {torch.__version__} does not export its device guards"
    # Autograd asks a device's guard for the current stream. The CPU's guard answers without doing anything.
    patches.callback(guards.__setitem__, _CUDA, guards[_CUDA])
    guards[_CUDA] = guards[_CPU]
    fakes = torch._subclasses.fake_tensor
    patches.set(fakes, "init_gpu_context", lambda _: None)
    patches.set(fakes.FakeTensorMode, "avoid_device_init", True)
    for kind in (fakes.FakeTensor, torch._subclasses.functional_tensor.FunctionalTensor):
        patches.wrap(kind, "to", _to)
        patches.wrap(kind, "cuda", _cuda)
    patches.wrap(torch.fx.experimental.proxy_tensor, "unset_fake_temporarily", _folding_on_host)
    backward.install(patches)
    install_attention(patches)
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
    """C++ would ask that guard for the current device, and be told that it is the CPU."""
    return to(tensor, *map(_numbered, args), **{name: _numbered(value) for name, value in kwargs.items()})


def _cuda(cuda: Any, tensor: Any, device: Any = None, *args: Any, **kwargs: Any) -> Any:
    return cuda(tensor, _numbered("cuda" if device is None else device), *args, **kwargs)


def _numbered(value: Any) -> Any:
    is_bare = isinstance(value, (str, torch.device)) and str(value) == "cuda"
    return torch.device("cuda", marks.thread.device) if is_bare else value


OPERATORS = {f"_scaled_dot_product_{backend}_attention" for backend in ("flash", "efficient", "cudnn")}


def fill(results: Any, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Writes the output and the log of each row's sum into blank results."""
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
