"""Copies a launch's tensors to the host, for an examiner that must not touch CUDA."""

from collections.abc import Callable
from typing import Any

import torch

from shmemdoctor.tensors.lazy import lazy_zeros
from shmemdoctor.tensors.snapshot import MAX_BYTES


def host_copier() -> Callable[[Any], Any]:
    """Returns a function that copies a tensor. Views of one storage stay views of one storage."""
    storages: dict[int, Any] = {}

    def copy(tensor: Any) -> Any:
        storage = tensor.untyped_storage()
        if storage.data_ptr() not in storages:
            # One that is too large for a proof only has to have the right size.
            storages[storage.data_ptr()] = (
                storage.cpu() if storage.nbytes() <= MAX_BYTES else lazy_zeros(storage.nbytes())
            )
        view = torch.empty(0, dtype=tensor.dtype, device="cpu")
        return view.set_(storages[storage.data_ptr()], tensor.storage_offset(), tensor.shape, tensor.stride())

    return copy
