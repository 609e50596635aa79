"""Makes tensors of the right shape that take no memory until they are written."""

import mmap
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

_MAP_NORESERVE = 0x4000  # so that neither the mapping nor a fork counts against the machine's memory
_WORTH_A_MAPPING = 1 << 14
_CUDA_ALIGNMENT = 512


def lazy_zeros(size: int) -> Any:
    """Returns a storage of `size` bytes."""
    if size < _WORTH_A_MAPPING:
        return torch.zeros(size, dtype=torch.uint8, device="cpu").untyped_storage()
    return _mapped(size)


def _mapped(size: int) -> Any:
    pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_NORESERVE)
    storage = torch.frombuffer(pages, dtype=torch.uint8).untyped_storage()
    storage._virtual_lazy = True
    return storage


def align(storage: Any) -> None:
    """Moves it to an address such as CUDA's allocator gives: a library may choose its kernel by that."""
    if storage.data_ptr() % _CUDA_ALIGNMENT and hasattr(storage, "_swap_data_ptr_"):
        with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
            aligned = _mapped(storage.nbytes())
            aligned.copy_(storage)
            storage._swap_data_ptr_(aligned)


def on_meta(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Returns the operator's result, without values."""

    def shape_only(tensor: Any) -> Any:
        return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")

    args, kwargs = tree_map_only(torch.Tensor, shape_only, (args, kwargs))
    if any(parameter.name == "device" for parameter in func._schema.arguments):
        kwargs["device"] = torch.device("meta")
    if kwargs.get("generator") is not None:
        kwargs["generator"] = None
    return func(*args, **kwargs)


def lazy_like(result: Any) -> Any:
    def with_memory(shape: Any) -> Any:
        storage = lazy_zeros(shape.untyped_storage().nbytes())
        return torch.empty(0, dtype=shape.dtype, device="cpu").set_(
            storage, shape.storage_offset(), shape.shape, shape.stride()
        )

    return tree_map_only(torch.Tensor, with_memory, result)
