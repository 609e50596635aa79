"""Intercepts torch's Python API, to answer for a tensor's device, moves between devices, and reads of values."""

import contextlib
import re
import sys
import traceback
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.overrides import TorchFunctionMode, _get_current_function_mode_stack
from torch.utils._device import DeviceContext, _device_constructors

from shmemdoctor.examination.context import Context
from shmemdoctor.made_up import floats
from shmemdoctor.made_up.floats import origins_in
from shmemdoctor.made_up.libraries import IF_FINITE
from shmemdoctor.source import sites
from shmemdoctor.tensors import marks
from shmemdoctor.tensors.marks import place_named
from shmemdoctor.virtual_gpu import extensions, kernel_runs
from shmemdoctor.virtual_gpu.library_types import inner_tensors, is_wrapper
from shmemdoctor.virtual_gpu.reads import Reads

_Tensor = torch.Tensor
_PLAIN_PROPERTIES = "shape dtype ndim requires_grad grad data _base is_sparse is_meta layout grad_fn is_leaf is_nested"
_PLAIN_METHODS = "size stride dim numel is_contiguous element_size view untyped_storage is_floating_point is_complex"
_PLAIN = {
    *(getattr(_Tensor, name).__get__ for name in _PLAIN_PROPERTIES.split()),
    *(getattr(_Tensor, name) for name in _PLAIN_METHODS.split()),
    _Tensor.__len__,
}
_FROM_DATA = {torch.tensor, torch.as_tensor, torch.asarray, _Tensor.new_tensor}
_CONVERSIONS = ("__array__", "__bool__", "__int__", "__index__", "__float__", "__complex__")
_READS = ("item", "tolist", "numpy", "equal", "allclose", *_CONVERSIONS)
_ADDRESSES = ("data_ptr", "const_data_ptr")
_TAKES_ONLY_LAYOUT = re.compile(r".*_(as|like)|new_\w+|__get__|__set__")
# What a tensor says of itself, given the index of its virtual GPU.
_CLAIMS: dict[Any, Callable[[int], Any]] = {
    _Tensor.device.__get__: lambda place: torch.device("cuda", place),
    _Tensor.is_cuda.__get__: lambda _: True,
    _Tensor.is_cpu.__get__: lambda _: False,
    _Tensor.get_device: lambda place: place,
}


@contextlib.contextmanager
def placing(place: int | None, *, moving: bool = False) -> Iterator[None]:
    """Puts the tensors that are made from nothing at this place, and with `moving` all new ones."""
    thread = marks.thread
    before = thread.place, thread.moving
    thread.place, thread.moving = place, moving
    try:
        yield
    finally:
        thread.place, thread.moving = before


class Functions(TorchFunctionMode):  # type: ignore[misc]
    def __init__(self, context: Context, reads: Reads) -> None:
        super().__init__()
        self._context, self._reads = context, reads
        self._constructors = _device_constructors()
        self._handlers: dict[Any, Callable[..., Any]] = {
            **{getattr(_Tensor, name): self._read for name in _READS},
            **dict.fromkeys((torch.equal, torch.allclose, torch.is_nonzero), self._read),
            **dict.fromkeys((_Tensor.__repr__, _Tensor.__format__), self._show),
            **{getattr(home, name): self._check_finite for home in (torch, _Tensor) for name in IF_FINITE},
            **dict.fromkeys((_Tensor.__ne__, _Tensor.ne, torch.ne), self._check_finite),
            torch.device: _device,
            torch._C._nn._parse_to: _parse_to,
            _Tensor.to: _to,
            torch.ops.prims.device_put.default: lambda _, tensor, device, *__: _move(tensor, place_named(device)),
            _Tensor.cuda: _cuda,
            _Tensor.cpu: _cpu,
            _Tensor.type: _type,
            _Tensor.type_as: _type_as,
            _Tensor.pin_memory: lambda _, tensor, *__, **___: _pinned(tensor.clone()),
            _Tensor.is_pinned: lambda _, tensor, *__, **___: hasattr(marks.storage_of(tensor), "_virtual_pinned"),
            _Tensor.record_stream: lambda *_: None,
            **{getattr(_Tensor, name): self._address for name in _ADDRESSES if hasattr(_Tensor, name)},
            _Tensor.__dlpack__: self._export,
            torch.nn.functional.one_hot: _one_hot,
            torch.nn.functional.scaled_dot_product_attention: self._attend,
        }

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _PLAIN or (marks.thread.compiling and _is_traced((*args, *kwargs.values()))):
            return func(*args, **kwargs)
        if claim := _CLAIMS.get(func):
            place = marks.place_of(args[0])
            return func(*args) if place is None else claim(place)
        if any(kind is not _Tensor for kind in types) and torch._C._is_torch_function_enabled():
            return NotImplemented  # the subclass goes first, so that its own code runs on the virtual GPU
        try:
            if handler := self._handlers.get(func):
                return handler(func, *args, **kwargs)
            return self._call(func, args, kwargs)
        except (RuntimeError, AssertionError) as error:
            if extensions.NO_GPU.search(str(error)):  # the script may catch this and carry on by another path
                name = getattr(func, "__name__", func)
                self._context.gap("unsupported", f"{name} needs a real GPU", self._context.sites.here())
            raise
        except (AttributeError, KeyError, NameError) as error:
            if sites.is_own(traceback.extract_tb(error.__traceback__)[-1].filename) and func.__name__ != "__get__":
                self._context.fault(error)
            raise

    def _call(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        values = (*args, *kwargs.values())
        storages = marks.storages_in(values)
        device = kwargs.get("device")
        if device is None and func in self._constructors:
            device = _default_device()
        if device is not None:
            place = place_named(device)
            kwargs = {**kwargs, "device": device if place is None else "cpu"}
        elif func in _FROM_DATA and args and not isinstance(args[0], _Tensor):
            place = None
        else:
            place = marks.first_place(storages)
        pinned = kwargs.get("pin_memory")
        if pinned:
            kwargs = {**kwargs, "pin_memory": False}
        thread, operated = marks.thread, set[int]()
        indexes = _marked_host_integers(values) if any(map(_is_marked_on_host, storages)) else []
        before = thread.place, thread.moving, thread.operated
        thread.place, thread.moving = place, device is not None
        if indexes:
            thread.operated = operated
        try:
            result = func(*args, **kwargs)
        finally:
            thread.place, thread.moving, thread.operated = before
        made = marks.storages_in([result])
        if indexes and not _TAKES_ONLY_LAYOUT.fullmatch(func.__name__):
            self._note_direct_reads(indexes, made, operated)
        if func in (torch.as_tensor, torch.asarray) and marks.place_of(result) != place:
            return _move(result, place)  # it may share memory with what it was given
        # Some functions make their result out of the operators' sight.
        origins = origins_in(values)
        sparse = any(isinstance(storage, _Tensor) for storage in storages)
        if sparse or func in _FROM_DATA or func is _Tensor.__deepcopy__:
            origins |= marks.origins_of(storages[1:] if func is _Tensor.new_tensor else storages)
        for storage in made:
            if origins:
                self._reads.written([storage], origins)
            if place is not None and not hasattr(storage, "_virtual_device") and _is_new(func, storage, storages):
                marks.set_place(storage, place)
        if origins and func is _Tensor.__setitem__:
            self._reads.written(storages[:1], origins)
        return _pinned(result) if pinned else result

    def _note_direct_reads(self, indexes: list[Any], made: list[Any], operated: set[int]) -> None:
        """What no operator was given, torch's C++ has read for itself, as `tensor_split` does."""
        seen = {*operated, *map(id, made)}
        unseen = [storage for storage in indexes if id(storage) not in seen]
        if made and unseen:
            self._reads.size_by(marks.origins_of(unseen))

    def _read(self, func: Any, *args: Any, **kwargs: Any) -> Any:
        marks.thread.read = marks.EXACT  # a wrapper's marks are on what it wraps, which an operator reads in turn
        with _accounted_for():
            value = func(*args, **kwargs)
        if func.__name__ in ("numpy", "__array__"):
            marks.storage_of(args[0])._virtual_shared = True
        is_wrapped = any(map(is_wrapper, marks.tensors_in(args)))
        origins = marks.thread.read if is_wrapped else marks.origins_of(marks.storages_in(args))
        return self._reads.deliver(value, origins, func.__name__) if origins else value

    def _check_finite(self, func: Any, *args: Any, **kwargs: Any) -> Any:
        is_check = len(args) == 1 or (len(args) == 2 and args[0] is args[1])  # only NaN differs from itself
        if kwargs or not is_check or args[0].layout != torch.strided:
            return self._call(func, args, kwargs)
        # A DTensor may need the other ranks for this, whether or not its own part is marked.
        result = self._call(func, args, kwargs) if is_wrapper(args[0]) else None
        storages = marks.storages_in(inner_tensors(args[0] if result is None else result))
        if marks.origins_of(storages):
            return floats.answer_for(args[0].shape, storages, IF_FINITE.get(func.__name__, False))
        return self._call(func, args, kwargs) if result is None else result

    def _show(self, func: Any, tensor: Any, *args: Any, **kwargs: Any) -> Any:
        is_outermost = not marks.thread.reading
        with _accounted_for():
            text = func(tensor, *args, **kwargs)
        origins = marks.origins_of([marks.storage_of(tensor)])
        if is_outermost and origins:
            self._reads.show(origins, func.__name__)
        return text

    def _address(self, func: Any, tensor: Any) -> Any:
        if not is_wrapper(tensor):
            kernel_runs.expose(marks.storage_of(tensor), sys._getframe(2), self._reads)
        return func(tensor)

    def _attend(self, func: Any, *args: Any, **kwargs: Any) -> Any:
        """A script may allow only backends that the CPU lacks."""
        allowed = torch.backends.cuda.math_sdp_enabled()
        torch.backends.cuda.enable_math_sdp(True)
        try:
            return self._call(func, args, kwargs)
        finally:
            torch.backends.cuda.enable_math_sdp(allowed)

    def _export(self, func: Any, tensor: Any, **kwargs: Any) -> Any:
        extensions.report_export(self._context, tensor)
        marks.storage_of(tensor)._virtual_shared = True
        if origins := marks.origins_of([marks.storage_of(tensor)]):
            self._reads.decide(origins)
        return func(tensor, **kwargs)


def _is_traced(values: tuple[Any, ...]) -> bool:
    has_fake_mode = torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None
    with torch._C.DisableTorchFunction():
        return has_fake_mode or any(map(torch._subclasses.fake_tensor.is_fake, marks.tensors_in(values)))


def _one_hot(one_hot: Any, tensor: Any, num_classes: int = -1) -> Any:
    place = marks.place_of(tensor)
    if num_classes < 0 or place is None:
        return one_hot(tensor, num_classes)
    with placing(place):  # the CPU's version reads the indices to check them, and CUDA's does not
        return (tensor.unsqueeze(-1) == torch.arange(num_classes, device="cpu")).long()


def _marked_host_integers(values: tuple[Any, ...]) -> list[Any]:
    pairs = ((tensor, marks.storage_of(tensor)) for tensor in marks.tensors_in(values[1:]))
    return [storage for tensor, storage in pairs if _is_marked_on_host(storage) and not tensor.is_floating_point()]


def _is_marked_on_host(storage: Any) -> bool:
    return getattr(storage, "_virtual_device", None) is None and bool(getattr(storage, "_virtual_origins", None))


def _is_new(func: Any, storage: Any, inputs: list[Any]) -> bool:
    return getattr(func, "__name__", "") != "__get__" and not any(storage is given for given in inputs)


@contextlib.contextmanager
def _accounted_for() -> Iterator[None]:
    before, marks.thread.reading = marks.thread.reading, True
    try:
        yield
    finally:
        marks.thread.reading = before


def _default_device() -> Any:
    modes = reversed(_get_current_function_mode_stack())
    return next((mode.device for mode in modes if isinstance(mode, DeviceContext)), None)


def _device(make: Any, *args: Any, **kwargs: Any) -> Any:
    return make("cuda", args[0]) if len(args) == 1 and isinstance(args[0], int) else make(*args, **kwargs)


def _parse_to(parse: Any, *args: Any, **kwargs: Any) -> Any:
    if args and isinstance(args[0], _Tensor):
        place = marks.place_of(args[0])
        args = (args[0].device if place is None else place, args[0].dtype, *args[1:])
    if args and isinstance(args[0], int):
        args = (f"cuda:{args[0]}", *args[1:])
    if isinstance(kwargs.get("device"), int):
        kwargs["device"] = f"cuda:{kwargs['device']}"
    return parse(*args, **kwargs)


def _to(to: Any, tensor: Any, *args: Any, copy: bool = False, **kwargs: Any) -> Any:
    if [type(argument) for argument in args[-2:]] == [bool, bool]:
        args, copy = args[:-1], args[-1]
    device, dtype, _, memory_format = _parse_to(torch._C._nn._parse_to, *args, **kwargs)
    options = {"copy": copy, "memory_format": memory_format or torch.preserve_format}
    if device is not None and device.type not in ("cuda", "cpu"):
        return to(tensor, device, dtype, **options)
    return _move(tensor, marks.place_of(tensor) if device is None else place_named(device), dtype, **options)


def _cuda(_: Any, tensor: Any, device: Any = None, non_blocking: bool = False, **kwargs: Any) -> Any:
    return _move(tensor, place_named("cuda" if device is None else device), **kwargs)


def _cpu(_: Any, tensor: Any, memory_format: Any = torch.preserve_format) -> Any:
    return _move(tensor, None, memory_format=memory_format)


def _move(tensor: Any, place: int | None, dtype: Any = None, *, copy: bool = False, **options: Any) -> Any:
    source = marks.place_of(tensor)
    with placing(place, moving=True):
        moved = tensor.to(dtype or tensor.dtype, copy=copy or place != source, **options)
    if place != source and moved.grad_fn is not None:
        moved.grad_fn.register_hook(lambda gradients, _: tuple(_move_gradient(one, source) for one in gradients))
    return moved


def _move_gradient(gradient: Any, place: int | None) -> Any:
    marks.thread.place = place  # where backward goes on, and makes its zeros
    with torch._C.DisableTorchFunction():
        return None if gradient is None else _move(gradient, place)


def _type(convert: Any, tensor: Any, dtype: Any = None, *_: Any, **__: Any) -> Any:
    place = marks.place_of(tensor)
    if dtype is None:
        name = convert(tensor)
        return name if place is None else name.replace("torch.", "torch.cuda.")
    if isinstance(dtype, torch.dtype):
        return _move(tensor, place, dtype)
    name = dtype if isinstance(dtype, str) else f"{dtype.__module__}.{dtype.__name__}"
    target = place_named("cuda") if ".cuda." in name else None
    return _move(tensor, target, getattr(torch, name.rpartition(".")[2]).dtype)


def _type_as(_: Any, tensor: Any, other: Any) -> Any:
    return _move(tensor, marks.place_of(other), other.dtype)


def _pinned(tensor: Any) -> Any:
    marks.storage_of(tensor)._virtual_pinned = True
    return tensor
