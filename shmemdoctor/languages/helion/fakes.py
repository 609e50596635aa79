"""Gives Helion tensors that only claim to be on the GPU, to trace a kernel or to rehearse its host function."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map
from torch.utils.weak import WeakIdKeyDictionary

from shmemdoctor.tensors import marks
from shmemdoctor.tensors.arguments import map_tensors, tensors_of

_ALIGNMENT = 16


class _ClaimedDevice(TorchFunctionMode):  # type: ignore[misc]
    """Helion asks a real argument for its device in fake mode, where the virtual GPU has stepped aside."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        asks_device = func == torch.Tensor.device.__get__ and not torch._subclasses.fake_tensor.is_fake(args[0])
        if asks_device and (place := marks.place_of(args[0])) is not None:
            return torch.device("cuda", place)
        return func(*args, **(kwargs or {}))


class _WithoutMemory(TorchFunctionMode):  # type: ignore[misc]
    """Has meta tensors stand for the program's own and for new ones on the GPU, and claim to be there."""

    def __init__(self, device: Any) -> None:
        super().__init__()
        self._claims = {torch.Tensor.device.__get__: device, torch.Tensor.is_cuda.__get__: device.type == "cuda"}
        self._kind, self._made = device.type, WeakIdKeyDictionary()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = tree_map(self._moved, (args, kwargs or {}))
        if func in self._claims and args[0].is_meta:
            return self._claims[func]
        result = args[0].to("meta") if func is torch.Tensor.cuda else func(*args, **kwargs)
        self._made.update((tensor, None) for tensor in tensors_of([result]))
        return result

    def _moved(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return value if value.is_meta or value in self._made else _blank(value, "meta")
        return "meta" if isinstance(value, (str, torch.device)) and str(value).startswith(self._kind) else value


@contextlib.contextmanager
def traced() -> Iterator[None]:
    before, marks.thread.compiling = marks.thread.compiling, True
    try:
        with _ClaimedDevice():
            yield
    finally:
        marks.thread.compiling = before


@contextlib.contextmanager
def blanks(arguments: tuple[Any, ...], device: Any) -> Iterator[tuple[Any, ...]]:
    """Yields arguments that compile alike, and share no memory with these.

    Nothing in the block reaches a real GPU: a fork must not use it, and a blank index would break it.
    """
    if any(marks.place_of(tensor) is not None for tensor in tensors_of(arguments)):  # on the virtual GPU
        yield tuple(map_tensors(arguments, lambda tensor: _blank(tensor, tensor.device)))
        return
    given = tuple(map_tensors(arguments, lambda tensor: _blank(tensor, "meta")))
    with _WithoutMemory(device):
        yield given


def _blank(tensor: Any, device: Any) -> Any:
    offset = tensor.storage_offset() % _ALIGNMENT
    span = 1 + sum(max(size - 1, 0) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return torch.empty(offset + span, dtype=tensor.dtype, device=device).as_strided(
        tensor.shape, tensor.stride(), offset
    )
