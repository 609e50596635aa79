"""A launch with its tensors copied to the host, for an examiner that must not touch CUDA."""

from dataclasses import replace
from typing import Any

import torch

from shmemdoctor.languages.triton.capture import InterceptedCall
from shmemdoctor.languages.triton.compat.launcher.layers import Call
from shmemdoctor.tensors.arguments import map_tensors
from shmemdoctor.tensors.lazy import lazy_zeros
from shmemdoctor.tensors.snapshot import MAX_BYTES


def on_host(captured: InterceptedCall) -> InterceptedCall:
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

    def copied(call: Call | None) -> Call | None:
        if call is None:
            return None
        keywords = {name: map_tensors(value, copy) for name, value in call.keywords.items()}
        return Call(call.layer, map_tensors(call.arguments, copy), keywords)

    variants = [replace(variant, call=copied(variant.call)) for variant in captured.variants]
    return replace(captured, call=copied(captured.call), variants=variants)
