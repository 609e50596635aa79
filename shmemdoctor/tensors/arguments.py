"""Finds, copies and makes the tensors of a kernel's arguments. A blank one takes no memory until it is written."""

import contextlib
import copy
import ctypes
import functools
import mmap
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from shmemdoctor.tensors import marks

_MAP_NORESERVE = 0x4000  # so that neither the mapping nor a fork counts against the machine's memory
_WORTH_A_MAPPING = 1 << 14
_CUDA_ALIGNMENT = 512
_MOST_BYTES = 256 << 20
_NOT_COPIED = frozenset([marks.Origin("host copy", "a tensor that was not copied")])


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
    """Moves the storage to an address such as CUDA's allocator gives: a library may choose its kernel by that."""
    if storage.data_ptr() % _CUDA_ALIGNMENT and hasattr(storage, "_swap_data_ptr_"):
        with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
            aligned = _mapped(storage.nbytes())
            aligned.copy_(storage)
            storage._swap_data_ptr_(aligned)


def view_on(storage: Any, like: Any) -> Any:
    """Returns a tensor that lies in the storage as `like` does in its own."""
    view = torch.empty(0, dtype=like.dtype, device=storage.device)
    return view.set_(storage, like.storage_offset(), like.shape, like.stride())


class _Layout(NamedTuple):
    """Describes a tensor without its values."""

    shape: tuple[int, ...]
    stride: tuple[int, ...]
    dtype: Any
    offset: int = 0
    nbytes: int = 0


def blank_result(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Returns the operator's result, with zeros for values. A training loop asks for the same ones at every step."""
    given = _described(args), tuple((name, _described(value)) for name, value in kwargs.items())
    return _mapped_over(_layouts_of_result(func, *given, torch.get_default_dtype()), _Layout, _with_memory)


def named_arguments(func: Any, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    """Returns an operator's arguments by their names in its schema."""
    return dict(zip((one.name for one in func._schema.arguments), args, strict=False)) | kwargs


def blank(shape: Any, dtype: Any) -> Any:
    return _with_memory(_layout_of(torch.empty(shape, dtype=dtype, device="meta")))


def blank_like(tensor: Any) -> Any:
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        outline = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")
        return _with_memory(_layout_of(outline))


def _described(value: Any) -> Any:
    """Returns an argument in a form that can be hashed. The type tells 1 from 1.0 and True, which give other dtypes."""
    if isinstance(value, torch.Tensor):
        return _Layout(value.shape, value.stride(), value.dtype)
    if isinstance(value, (list, tuple)):
        return tuple(map(_described, value))
    return _Given(type(value), None if isinstance(value, torch._C.Generator) else value)


class _Given(NamedTuple):
    kind: type
    value: Any


@functools.lru_cache(maxsize=1 << 13)
def _layouts_of_result(func: Any, args: Any, kwargs: Any, _default_dtype: Any) -> Any:
    def argument(one: Any) -> Any:
        if isinstance(one, _Layout):
            return torch.empty_strided(one.shape, one.stride, dtype=one.dtype, device="meta")
        return one.value if isinstance(one, _Given) else list(map(argument, one))

    named = {name: argument(value) for name, value in kwargs}
    if any(parameter.name == "device" and parameter.kwarg_only for parameter in func._schema.arguments):
        named["device"] = torch.device("meta")
    return _mapped_over(func(*argument(args), **named), torch.Tensor, _layout_of)


def _layout_of(tensor: Any) -> _Layout:
    size = tensor.untyped_storage().nbytes()
    return _Layout(tensor.shape, tensor.stride(), tensor.dtype, tensor.storage_offset(), size)


def _with_memory(layout: _Layout) -> Any:
    tensor = torch.empty(0, dtype=layout.dtype, device="cpu")
    return tensor.set_(lazy_zeros(layout.nbytes), layout.offset, layout.shape, layout.stride)


def _mapped_over(value: Any, kind: type, change: Callable[[Any], Any]) -> Any:
    if isinstance(value, kind):
        return change(value)
    if isinstance(value, (list, tuple)):
        parts = [_mapped_over(part, kind, change) for part in value]
        return parts if isinstance(value, list) else tuple(parts)
    return value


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
