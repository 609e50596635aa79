"""Implements arithmetic on bf16 and fp8 for the interpreter.

It stores them as integers and, without a word, computes with those. Here every operation but a move of bits gets
fp32 operands, and its result is rounded back.
"""

import functools
import re
from typing import Any

import numpy as np
import torch
import triton.language as tl

_TORCH_NAMES = {
    "bf16": "bfloat16",
    "fp8e4nv": "float8_e4m3fn",
    "fp8e5": "float8_e5m2",
    "fp8e4b8": "float8_e4m3fnuz",
    "fp8e5b16": "float8_e5m2fnuz",
}
_MOVES_BITS = re.compile(
    r"load|store|scatter|gather|bitcast|ptr|atomic|splat|broadcast|reshape|trans|expand|select|cat|join|split|scaled"
)
_CASTS = ("create_si_to_fp", "create_ui_to_fp", "create_fp_to_si", "create_fp_to_ui", "create_fp_ext")
_NARROWING = ("create_fp_trunc", "create_fp_to_fp")


def is_narrow(handle: Any) -> bool:
    data = getattr(handle, "data", None)
    return isinstance(data, (np.ndarray, np.generic)) and handle.dtype.name in _TORCH_NAMES and data.dtype.kind == "u"


def widened(handle: Any) -> Any:
    if not is_narrow(handle):
        return handle
    return type(handle)(np.asarray(_values(handle.dtype.name)[handle.data]), tl.float32)


def narrowed(handle: Any, kind: Any) -> Any:
    dtype = getattr(torch, _TORCH_NAMES[kind.name])
    values = torch.tensor(np.asarray(handle.data, dtype=np.float32))
    if dtype.itemsize == 1:  # the GPU saturates
        values = values.clamp(torch.finfo(dtype).min, torch.finfo(dtype).max)
    bits = values.to(dtype).view(torch.int16 if dtype.itemsize == 2 else torch.int8).numpy()
    return type(handle)(bits.view(f"u{dtype.itemsize}"), kind)


@functools.cache
def _values(name: str) -> Any:
    """Returns the value of each pattern of bits."""
    dtype = getattr(torch, _TORCH_NAMES[name])
    patterns = np.arange(1 << 8 * dtype.itemsize).astype(f"i{dtype.itemsize}")
    return torch.from_numpy(patterns).view(dtype).float().numpy()


def install(interpreter: Any, builder: Any) -> None:
    for name in dir(builder):
        if name in (*_CASTS, *_NARROWING):
            setattr(builder, name, functools.partial(_cast, getattr(builder, name), builder.cast_impl))
        elif name.startswith("create_") and not _MOVES_BITS.search(name):
            setattr(builder, name, functools.partial(_compute, getattr(builder, name), name == "create_dot"))
    builder.get_bf16 = lambda value: narrowed(builder.get_fp32(value), tl.bfloat16)
    builder.create_atomic_rmw = functools.partial(_atomic, builder.create_atomic_rmw, builder)
    for kind in (interpreter.ReduceOps, interpreter.ScanOps):
        kind.apply = functools.partialmethod(_reduce, kind.apply)


def _cast(original: Any, plain_cast: Any, source: Any, target: Any, *rest: Any) -> Any:
    if target.scalar.name in _TORCH_NAMES:
        return narrowed(widened(source), target.scalar)
    return plain_cast(widened(source), target) if is_narrow(source) else original(source, target, *rest)


def _compute(original: Any, accumulates: bool, *args: Any, **kwargs: Any) -> Any:
    narrow = [operand for operand in args if is_narrow(operand)]
    if not narrow:
        return original(*args, **kwargs)
    result = original(*map(widened, args), **kwargs)
    if result is None or result.data.dtype.kind != "f" or (accumulates and not is_narrow(args[2])):
        return result
    return narrowed(result, narrow[-1].dtype)


def _atomic(original: Any, builder: Any, operation: Any, pointers: Any, value: Any, mask: Any, *rest: Any) -> Any:
    if not is_narrow(value):
        return original(operation, pointers, value, mask, *rest)
    if operation.name != "FADD" or np.unique(pointers.data[mask.data]).size != np.count_nonzero(mask.data):
        raise NotImplementedError(f"this atomic on {value.dtype.name}")
    before = builder.create_masked_load(pointers, mask, None, None, None, False)
    builder.create_masked_store(pointers, builder.create_fadd(before, value), mask, None, None)
    return before


def _reduce(operations: Any, original: Any, operands: Any) -> Any:
    tensors = list(operands) if isinstance(operands, (tuple, list)) else [operands]
    narrow = next((tensor.dtype for tensor in tensors if is_narrow(getattr(tensor, "handle", None))), None)
    if narrow is None:
        return original(operations, operands)
    wide = tuple(tensor.to(tl.float32) if is_narrow(tensor.handle) else tensor for tensor in tensors)
    results = original(operations, wide if isinstance(operands, (tuple, list)) else wide[0])
    if not isinstance(results, (tuple, list)):
        return results.to(narrow)
    return tuple(result.to(given.dtype) for result, given in zip(results, tensors, strict=True))
