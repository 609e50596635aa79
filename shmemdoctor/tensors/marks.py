"""Holds what the virtual GPU knows of a tensor: where it claims to be, and which of its values were never computed.

Both are kept on the storage, so that views share them.
"""

import threading
import weakref
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import torch

_untyped_storage = torch._C.TensorBase.untyped_storage


@dataclass(frozen=True)
class Origin:
    """Describes a kernel or an operator that did not run."""

    key: str
    label: str = field(compare=False)
    obstacle: str | None = None
    """This is why it cannot be computed on the CPU either."""
    is_kernel: bool = field(default=False, compare=False)
    if_finite: bool = False
    """Says whether the marked value only depends on whether the results are finite."""


Origins = frozenset[Origin]
EXACT: Origins = frozenset()


class _TorchThread(threading.local):
    place: int | None = None
    """This is where the running torch function puts a tensor that it makes from nothing. None is the host."""
    moving = False
    """Says whether that also holds for tensors made from others."""
    reading = False
    """Says whether a read is already accounted for."""
    read = EXACT
    """The operators of that read have been given values with these marks."""
    device = 0
    compiling = False
    """Says whether `torch.compile` is at work, on fake CUDA tensors."""
    passing_on = False
    """Says whether the next operator on a subclass is to be left to that subclass's C++."""
    operated: set[int] | None = None
    """If a torch function asks, this gathers the ids of the marked storages that its operators are given."""


thread = _TorchThread()
exposed: "weakref.WeakSet[Any]" = weakref.WeakSet()
"""These are storages whose address the script has taken."""
recordings: list["weakref.WeakSet[Any]"] = []
"""These are storages written while a CUDA graph is captured."""


def storage_of(tensor: Any) -> Any:
    with torch._C.DisableTorchFunction():
        try:
            return _untyped_storage(tensor)
        except (RuntimeError, NotImplementedError):  # sparse, or wrapped by torch.func
            if torch._C._functorch.is_functorch_wrapped_tensor(tensor):
                return storage_of(torch._C._functorch.get_unwrapped(tensor))
            return tensor


def place_named(device: Any) -> int | None:
    """Returns the index of the virtual GPU that a `device=` argument names, or None for any other device."""
    if isinstance(device, int):
        return device
    device = torch.device(device)
    if device.type != "cuda":
        return None
    return thread.device if device.index is None else int(device.index)


def place_of(tensor: Any) -> int | None:
    return getattr(storage_of(tensor), "_virtual_device", None)


def set_place(storage: Any, place: int | None) -> None:
    storage._virtual_device = place


def first_place(storages: Iterable[Any]) -> int | None:
    for storage in storages:
        place = getattr(storage, "_virtual_device", None)
        if place is not None:
            return int(place)
    return None


def is_shared(storage: Any) -> bool:
    """Tells whether another process or an array can read the storage. One that an array shares is not resizable."""
    if hasattr(storage, "_virtual_sent"):
        return True
    if isinstance(storage, torch.Tensor) or first_place([storage]) is not None:
        return False
    return hasattr(storage, "_virtual_shared") or not (storage.resizable() or hasattr(storage, "_virtual_lazy"))


def origins_of(storages: Iterable[Any]) -> Origins:
    found = EXACT
    for storage in storages:
        own = getattr(storage, "_virtual_origins", None)
        if own and own is not found:
            found = joined(found, own)
    return found


def joined(first: Origins, second: Origins) -> Origins:
    """Most tensors of a model have the same marks, and then share one set."""
    if second <= first:
        return first
    return second if first <= second else first | second


def set_origins(storage: Any, origins: Origins) -> None:
    storage._virtual_origins = origins
    for recording in recordings:
        recording.add(storage)


def add_origins(storage: Any, origins: Origins) -> None:
    set_origins(storage, joined(getattr(storage, "_virtual_origins", EXACT), origins))


def tensors_in(values: Iterable[Any]) -> list[Any]:
    found = []
    for value in values:
        if isinstance(value, torch.Tensor):
            found.append(value)
        elif isinstance(value, (list, tuple)) and value and type(value) is not torch.Size:
            found += tensors_in(value)
    return found


def distinct(storages: Iterable[Any]) -> list[Any]:
    return list({id(storage): storage for storage in storages}.values())


def storages_in(values: Iterable[Any]) -> list[Any]:
    return [storage_of(tensor) for tensor in tensors_in(values)]
