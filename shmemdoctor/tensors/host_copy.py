"""Copies a launch's tensors to the host, for an examiner that must not touch CUDA."""

from collections.abc import Callable
from typing import Any

import torch

from shmemdoctor.tensors import marks
from shmemdoctor.tensors.lazy import lazy_zeros

_MOST_BYTES = 256 << 20
_NOT_COPIED = frozenset([marks.Origin("host copy", "a tensor that was not copied")])


def host_copier() -> Callable[[Any], Any]:
    """Returns a function that copies a tensor. Views of one storage stay views of one storage."""
    storages: dict[int, Any] = {}

    def copy(tensor: Any) -> Any:
        storage = tensor.untyped_storage()
        if storage.data_ptr() not in storages:
            is_small = storage.nbytes() <= _MOST_BYTES
            storages[storage.data_ptr()] = copied = storage.cpu() if is_small else lazy_zeros(storage.nbytes())
            marks.set_origins(copied, marks.EXACT if is_small else _NOT_COPIED)
        view = torch.empty(0, dtype=tensor.dtype, device="cpu")
        return view.set_(storages[storage.data_ptr()], tensor.storage_offset(), tensor.shape, tensor.stride())

    return copy
