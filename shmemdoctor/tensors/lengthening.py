"""Makes a kernel's inputs longer, for a launch whose own never reach a second tile, or were never computed.

Nothing says which integer is a length. So each is raised in turn, and stays so if the kernel then has more to do.
Tensors keep their strides and get room at their ends. Their rows then overlap, which does no harm to noise.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from shmemdoctor.tensors import marks
from shmemdoctor.tensors.arguments import lazy_zeros, map_tensors, view_on

Arguments = dict[str, Any]
_ROOM = 1 << 27  # bytes, which cost nothing until they are touched
_MOST_INTEGERS = 1 << 20  # a larger tensor holds packed weights
_PASSES = 2  # a query may only grow once its keys have


def lengthened(arguments: Arguments, step: int, work: Callable[[Arguments], int]) -> Arguments | None:
    """Adds `step` to the lengths. `work` counts what the kernel then touches, and is 0 where it goes wrong."""
    storages: dict[int, Any] = {}
    best = {name: map_tensors(value, functools.partial(_roomy, storages)) for name, value in arguments.items()}
    most, unraised = work(best), list(best)
    lengths = (value for value in arguments.values() if _holds_indexes(value) and value.dim() == 1 and value.numel())
    longest = max((int(value.max()) for value in lengths), default=0)
    for _ in range(_PASSES):
        for name in list(unraised):
            for value in _raised(best[name], step, longest):
                if (done := work({**best, name: value})) > most:
                    best[name], most = value, done
                    unraised.remove(name)
                    break
    return best if most else None


def _holds_indexes(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.dtype in (torch.int32, torch.int64)


def _roomy(storages: dict[int, Any], tensor: Any) -> Any:
    """Integers that no kernel has computed become 0, 1, 2, ..., which can be offsets, pages or short lengths."""
    storage = marks.storage_of(tensor)
    if _holds_indexes(tensor):
        is_known = not marks.origins_of([storage]) or _is_large(tensor)
        return tensor if is_known else _holding(_places(tensor), tensor)
    if id(storage) not in storages:
        storages[id(storage)] = lazy_zeros(storage.nbytes() + _ROOM)
    return view_on(storages[id(storage)], tensor)


def _raised(value: Any, step: int, longest: int) -> Iterator[Any]:
    """Yields the value with longer lengths, with wider gaps between offsets, and with lengths beyond all others."""
    if type(value) is int and value < step:
        yield value + step
    elif _holds_indexes(value) and not _is_large(value):
        yield _holding(_whole(value) + step, value)
        yield _holding(_whole(value) + step * _places(value), value)
        yield _holding(_whole(value) + step + longest, value)


def _whole(tensor: Any) -> Any:
    return torch.empty(0, dtype=tensor.dtype, device="cpu").set_(marks.storage_of(tensor))


def _is_large(tensor: Any) -> bool:
    return len(_whole(tensor)) > _MOST_INTEGERS


def _places(tensor: Any) -> Any:
    """Numbers the elements of the tensor's storage, from the tensor's own start."""
    return torch.arange(len(_whole(tensor)), dtype=tensor.dtype, device="cpu") - tensor.storage_offset()


def _holding(values: Any, like: Any) -> Any:
    return view_on(values.untyped_storage(), like)
