"""Lets Helion trace a kernel with fake CUDA tensors beside the virtual GPU."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from shmemdoctor.tensors import marks


class _ClaimedDevice(TorchFunctionMode):  # type: ignore[misc]
    """Helion asks a real argument for its device in fake mode, where the virtual GPU has stepped aside."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        asks_device = func == torch.Tensor.device.__get__ and not torch._subclasses.fake_tensor.is_fake(args[0])
        if asks_device and (place := marks.place_of(args[0])) is not None:
            return torch.device("cuda", place)
        return func(*args, **(kwargs or {}))


@contextlib.contextmanager
def traced() -> Iterator[None]:
    before, marks.thread.compiling = marks.thread.compiling, True
    try:
        with _ClaimedDevice():
            yield
    finally:
        marks.thread.compiling = before
