"""Defines the virtual GPU's generators, tensor types, events, streams and graphs.

Everything runs at once and in order, so they have little to do.
"""

import contextlib
import ctypes
import itertools
import weakref
import zlib
from collections.abc import Callable, Iterator
from typing import Any

import torch

from shmemdoctor.made_up.timed import timer
from shmemdoctor.source.sites import user_frame
from shmemdoctor.tensors import marks
from shmemdoctor.tensors.marks import place_named

_REPLAY = marks.Origin("graph", "the replay of a CUDA graph", "graphs are not replayed here")
_Generator = torch.Generator
_generator_states: dict[int, Any] = {}


def answering(value: Any) -> Callable[..., Any]:
    return lambda *_, **__: value


def nothing(*_: Any, **__: Any) -> None:
    return None


class _GeneratorKind(type(_Generator)):  # type: ignore[misc]
    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, _Generator)


class AnyGenerator(torch.Generator, metaclass=_GeneratorKind):  # type: ignore[misc]
    __init__ = set_offset = nothing
    get_offset = answering(0)

    def __new__(cls, device: Any = "cpu") -> Any:
        place = place_named(device)
        if place is None:
            return _Generator(device)
        generator = super().__new__(cls, "cpu")
        generator._place = place
        return generator

    @property
    def device(self) -> Any:
        return torch.device("cuda", self._place)

    def get_state(self) -> Any:
        """A GPU's state is a seed and an offset. Here the offset names the state of the CPU's generator."""
        state = super().get_state()
        offset = zlib.crc32(bytes(state.tolist())) << 8
        _generator_states[offset] = state
        return torch.tensor([self.initial_seed() >> 1, offset], device="cpu").view(torch.uint8)

    def set_state(self, state: Any) -> Any:
        known = _generator_states.get(int(state.view(torch.int64)[1]))
        return self if known is None else super().set_state(known)


def tensor_type(name: str) -> type:
    """Makes a stand-in for `torch.cuda.FloatTensor` or another of its kind."""
    on_host = getattr(torch, f"{name}Tensor")

    class Kind(type):
        def __call__(cls, *args: Any, **_: Any) -> Any:
            return on_host(*args).cuda()

        def __instancecheck__(cls, value: Any) -> bool:
            return isinstance(value, on_host) and marks.place_of(value) is not None

    return Kind(f"{name}Tensor", (), {"__module__": "torch.cuda", "dtype": on_host.dtype, "is_cuda": True})


class Event(torch.Event):  # type: ignore[misc]
    wait = synchronize = nothing
    query = answering(True)
    _is_timer = False

    def __new__(cls, *_: Any, **__: Any) -> Any:
        return super().__new__(cls, "cpu")

    def __init__(self, enable_timing: bool = False, *_: Any, **__: Any) -> None:
        self._is_timer = enable_timing

    def record(self, *_: Any, **__: Any) -> None:
        if self._is_timer:
            timer.start(user_frame())

    def elapsed_time(self, _end: Any) -> float:
        timer.stop()
        return 1.0


class Stream(torch.Stream):  # type: ignore[misc]
    priority = 0
    _as_parameter_ = ctypes.c_void_p(0)  # ctypes passes this in a stream's place
    _handles = itertools.count()  # the default stream is made first
    __init__ = __exit__ = synchronize = wait_stream = wait_event = nothing
    query = answering(True)
    priority_range = staticmethod(answering((0, -3)))

    def __new__(cls, *_: Any, **__: Any) -> Any:
        stream = super().__new__(cls, stream_id=0, device_index=0, device_type=0)
        stream.cuda_stream = next(cls._handles)
        return stream

    def __enter__(self) -> "Stream":
        return self

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.cuda_stream  # the protocol's version comes first

    @property
    def device(self) -> Any:
        return torch.device("cuda", marks.thread.device)

    def record_event(self, event: Any = None) -> Any:
        event = event or Event()
        event.record()
        return event


def for_any_device(original: Any, virtual: Any) -> Any:
    """Stands for `torch.Stream` or `torch.Event`, which are on the GPU unless they are told otherwise."""

    class Kind(type):
        def __call__(cls, device: Any = None, *args: Any, **kwargs: Any) -> Any:
            if cls is not stand_in:
                return super().__call__(*([] if device is None else [device]), *args, **kwargs)
            on_gpu = device is None or place_named(device) is not None
            return virtual(**kwargs) if on_gpu else original(device, *args, **kwargs)

        def __instancecheck__(cls, value: Any) -> bool:
            return issubclass(type(value), cls)

        def __subclasscheck__(cls, kind: type) -> bool:
            return issubclass(kind, original) if cls is stand_in else super().__subclasscheck__(kind)

    stand_in: type = Kind(original.__name__, (original,), {"__module__": "torch"})
    return stand_in


class MemPool:
    id = (0, 0)
    __init__ = nothing
    use_count, snapshot = answering(1), answering(())


class CUDAGraph:
    reset = enable_debug_mode = register_generator_state = instantiate = nothing
    pool = answering((0, 0))

    def __init__(self, *_: Any, **__: Any) -> None:
        self._written: weakref.WeakSet[Any] = weakref.WeakSet()

    def capture_begin(self, *_: Any, **__: Any) -> None:
        marks.recordings.append(self._written)

    def capture_end(self) -> None:
        marks.recordings.pop()

    def replay(self) -> None:
        for storage in list(self._written):
            marks.add_origins(storage, frozenset([_REPLAY]))


@contextlib.contextmanager
def capturing(cuda_graph: CUDAGraph, *_: Any, **__: Any) -> Iterator[None]:
    cuda_graph.capture_begin()
    try:
        yield
    finally:
        cuda_graph.capture_end()
