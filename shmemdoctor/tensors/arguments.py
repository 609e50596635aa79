"""Finds and copies the tensors among a kernel's arguments, however they are wrapped."""

import contextlib
import copy
import ctypes
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import torch

from shmemdoctor.tensors import marks
from shmemdoctor.tensors.lazy import lazy_zeros, view_on

_MOST_BYTES = 256 << 20
_NOT_COPIED = frozenset([marks.Origin("host copy", "a tensor that was not copied")])


def tensors_of(values: Iterable[Any]) -> Iterator[Any]:
    for value in values:
        if isinstance(value, torch.Tensor):
            yield value
        elif isinstance(value, (tuple, list)):
            yield from tensors_of(value)
        elif _wraps_tensor(value):
            yield from tensors_of([value.base])


def map_tensors(value: Any, change: Callable[[Any], Any]) -> Any:
    if isinstance(value, torch.Tensor):
        return change(value)
    if isinstance(value, (tuple, list)):
        items = [map_tensors(item, change) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    if _wraps_tensor(value):
        wrapper = copy.copy(value)
        wrapper.base = map_tensors(value.base, change)
        return wrapper
    return value


@contextlib.contextmanager
def on_plain_cpu() -> Iterator[None]:
    """Switches the virtual GPU off inside the block."""
    torch.set_num_threads(1)
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch(), torch.no_grad():
        yield


def bytes_of(storage: Any) -> Any:
    """Returns the storage's own memory as an array."""
    if not storage.nbytes():
        return np.empty(0, np.uint8)
    return np.frombuffer((ctypes.c_char * storage.nbytes()).from_address(storage.data_ptr()), np.uint8)


def _wraps_tensor(value: Any) -> bool:
    """Tells whether it is a tensor descriptor, or what `triton.reinterpret` returns."""
    return "base" in getattr(value, "__dict__", ())


def host_copier() -> Callable[[Any], Any]:
    """Returns what copies a tensor for an examiner, which must not touch CUDA. Views of one storage stay so."""
    storages: dict[int, Any] = {}

    def copy(tensor: Any) -> Any:
        storage = tensor.untyped_storage()
        if storage.data_ptr() not in storages:
            is_small = storage.nbytes() <= _MOST_BYTES
            storages[storage.data_ptr()] = copied = storage.cpu() if is_small else lazy_zeros(storage.nbytes())
            marks.set_origins(copied, marks.EXACT if is_small else _NOT_COPIED)
        return view_on(storages[storage.data_ptr()], tensor)

    return copy
