"""Supplies the common functions of libdevice, which the interpreter does not have."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter

from shmemdoctor.languages.triton.interpreter.narrow_floats import widened

_OPERATIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(np, name) for name in ("exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "sqrt", "rint")},
    **{name: getattr(np, name) for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh", "floor", "ceil", "trunc")},
    **{name: getattr(np, name) for name in ("isnan", "isinf", "fmod", "copysign")},
    "fast_expf": np.exp,
    "fast_logf": np.log,
    "fast_log2f": np.log2,
    "fast_tanhf": np.tanh,
    "fast_dividef": np.divide,
    "div_rn": np.divide,
    "pow": np.power,
    "atan": np.arctan,
    "atan2": np.arctan2,
    "nearbyint": np.rint,
    "round": lambda x: np.copysign(np.floor(np.abs(x) + 0.5), x),
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "erf": lambda x: torch.erf(torch.tensor(x)).numpy(),
}


def _elementwise(operation: Callable[..., Any]) -> Callable[..., Any]:
    def function(*operands: Any, **_: Any) -> Any:
        values = [
            widened(one.handle).data if isinstance(one, tl.tensor) else getattr(one, "value", one) for one in operands
        ]
        result = np.asarray(operation(*values))
        kind = tl.int1 if result.dtype == bool else tl.float32
        handle = interpreter.TensorHandle(result if kind is tl.int1 else result.astype(np.float32), kind)
        blocked = any(isinstance(one, tl.tensor) and one.type.is_block() for one in operands)
        return tl.tensor(handle, tl.block_type(kind, list(result.shape)) if blocked else kind)

    return function


FUNCTIONS = {name: _elementwise(operation) for name, operation in _OPERATIONS.items()}
