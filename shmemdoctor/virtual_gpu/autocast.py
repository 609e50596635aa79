"""Implements CUDA's autocast, for tensors that are really on the CPU."""

import contextlib
import functools
import re
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from shmemdoctor.examination.context import Context
from shmemdoctor.system.monkeypatches import Monkeypatches
from shmemdoctor.tensors import marks

_AUTOCAST = torch._C.DispatchKey.AutocastCUDA
_AUTOCAST_POLICIES = ("LOWER_PRECISION_FP", "FP32", "FP32_SET_OPT_DTYPE", "PROMOTE")
_register = torch.library.Library.impl


@contextlib.contextmanager
def through_autocast() -> Iterator[None]:
    """Routes this thread through autocast. The key stays excluded, as always, until the script turns it on."""
    torch._C._dispatch_tls_set_dispatch_key_included(_AUTOCAST, True)
    try:
        yield
    finally:
        torch._C._dispatch_tls_set_dispatch_key_included(_AUTOCAST, False)


def watch_autocast(patches: Monkeypatches, context: Context) -> None:
    def set_enabled(original: Any, *arguments: Any) -> None:
        if arguments[-1] and arguments[:-1] in ((), ("cuda",)) and _autocast_library() is None:
            context.gap("unsupported", "this torch does not ship its autocast lists", context.sites.here())
        original(*arguments)

    patches.wrap(torch, "set_autocast_enabled", set_enabled)


@functools.cache
def _autocast_library() -> Any:
    """Registers kernels that cast the virtual GPU's tensors. Returns None if this torch lacks the lists of operators.

    Those are read from the header that the installed torch was built with, so they follow the user's version.
    """
    header = Path(torch.__file__).parent / "include/ATen/autocast_mode.h"
    macros = header.read_text().replace("\\\n", " ") if header.exists() else ""
    lists = {policy: re.search(rf"#define AT_FORALL_{policy}\(_\)(.*)", macros) for policy in _AUTOCAST_POLICIES}
    if not all(lists.values()):
        return None
    library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch warns that its own kernels are replaced
        for policy, listed in lists.items():
            for name, overload in re.findall(r"_\((\w+)(?:,\s*(\w+))?\)", listed[1] if listed else ""):
                with contextlib.suppress(AttributeError):
                    operator = getattr(getattr(torch.ops.aten, name), overload or "default")
                    _register(library, operator, functools.partial(_run_cast, operator, policy), _AUTOCAST.name)
        for operator in (torch.ops.aten.norm.Scalar, torch.ops.aten.norm.ScalarOpt_dim):
            _register(library, operator, functools.partial(_run_cast, operator, "FP32"), _AUTOCAST.name)
    return library


def _run_cast(operator: Any, policy: str, *args: Any, **kwargs: Any) -> Any:
    with torch._C._ExcludeDispatchKeyGuard(torch._C.DispatchKeySet(_AUTOCAST)), torch._C.DisableTorchFunction():
        eligible = [tensor for tensor in marks.tensors_in((*args, *kwargs.values())) if _is_castable(tensor)]
        if policy == "FP32_SET_OPT_DTYPE":
            given = kwargs.get("dtype") or any(isinstance(value, torch.dtype) for value in args)
            if given or not _is_castable(args[0]):
                return operator(*args, **kwargs)
        wide = policy.startswith("FP32") or (policy == "PROMOTE" and any(t.dtype == torch.float32 for t in eligible))
        dtype = torch.float32 if wide else torch.get_autocast_dtype("cuda")
        if any(tensor.dtype != dtype for tensor in eligible):
            args, kwargs = tree_map_only(torch.Tensor, lambda t: t.to(dtype) if _is_castable(t) else t, (args, kwargs))
        return operator(*args, **kwargs)


def _is_castable(tensor: Any) -> bool:
    is_on_gpu = tensor.is_cuda or marks.place_of(tensor) is not None  # a fake one says so itself
    return bool(is_on_gpu and tensor.is_floating_point() and tensor.dtype != torch.float64)
