"""Supports what libraries add to torch: subclasses that wrap other tensors, as quantized weights do, and operators."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, Literal

import torch

from shmemdoctor.made_up.branches import Consequences
from shmemdoctor.system.monkeypatches import Monkeypatches
from shmemdoctor.tensors import marks

_GENERAL = ("", "CompositeExplicitAutograd", "CompositeImplicitAutograd", "CompositeExplicitAutogradNonFunctional")
_OF_TORCH = ("aten", "prim", "prims", "profiler", "c10d", "_c10d_functional", "inductor", "quantized", "torchvision")


def keep_wrappers_on_host(patches: Monkeypatches) -> None:
    """A wrapper lies on the CPU like any other tensor, since autograd would ask the driver for a CUDA one's stream."""
    make = torch.Tensor._make_wrapper_subclass

    def make_wrapper(*args: Any, **kwargs: Any) -> Any:
        place = None if kwargs.get("device") is None else marks.place_named(kwargs["device"])
        with torch._C.DisableTorchFunction():
            wrapper = make(*args, **(kwargs if place is None else {**kwargs, "device": "cpu"}))
        marks.set_place(marks.storage_of(wrapper), place)
        return wrapper

    patches.set(torch.Tensor, "_make_wrapper_subclass", staticmethod(make_wrapper))


def dispatch(func: Any, types: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Lets a subclass run the operator. DTensor's own code is in C++, which runs once the mode declines the call."""
    kind = next(kind for kind in types if not is_plain(kind))
    if not any(base.__name__ == "DTensor" for base in kind.__mro__):
        return kind.__torch_dispatch__(func, types, args, kwargs)
    marks.thread.passing_on = True
    try:
        return func(*args, **kwargs)
    finally:
        marks.thread.passing_on = False


def is_wrapper(tensor: Any) -> bool:
    return not is_plain(type(tensor))


def inner_tensors(tensor: Any) -> list[Any]:
    names = tensor.__tensor_flatten__()[0] if is_wrapper(tensor) and hasattr(tensor, "__tensor_flatten__") else None
    parts = marks.tensors_in(getattr(tensor, name) for name in names or ())
    return [inner for part in parts for inner in inner_tensors(part)] or [tensor]


def is_plain(kind: Any) -> bool:
    return kind.__torch_dispatch__ is torch.Tensor.__torch_dispatch__


def with_claimed_device(name: str, kwargs: dict[str, Any]) -> dict[str, Any]:
    """Returns an operator's options as the subclass would get them on a real GPU, so that it moves what it wraps."""
    thread = marks.thread
    if getattr(kwargs.get("device"), "type", None) != "cpu" and not (name == "_to_copy" and thread.moving):
        return kwargs
    return {**kwargs, "device": torch.device("cpu") if thread.place is None else torch.device("cuda", thread.place)}


class CustomOps:
    """Runs the operators that libraries register. Torch calls them with the virtual GPU switched off."""

    def __init__(self, reentered: Callable[[], Any]) -> None:
        self._reentered = reentered
        self._kernels: dict[tuple[str, str], Callable[..., Any]] = {}

    def watch_registrations(self, patches: Monkeypatches) -> None:
        patches.wrap(torch.library.Library, "impl", self._register)

    def _register(
        self, register: Any, library: Any, op_name: Any, fn: Any, dispatch_key: str = "", **options: Any
    ) -> Any:
        key = dispatch_key or library.dispatch_key or ""
        name = op_name if isinstance(op_name, str) else op_name.name()
        name = name if "::" in name else f"{library.ns}::{name}"
        if name.partition("::")[0] in _OF_TORCH or key == "Meta" or fn is torch.library.fallthrough_kernel:
            return register(library, op_name, fn, dispatch_key, **options)

        @functools.wraps(fn)
        def on_virtual_gpu(*args: Any, **kwargs: Any) -> Any:
            with self._reentered():
                return fn(*args, **kwargs)

        if not options.get("with_keyset"):
            self._kernels[name.removesuffix(".default"), key] = on_virtual_gpu
        return register(library, op_name, on_virtual_gpu, dispatch_key, **options)

    def kernel_for(self, func: Any, place: int | None) -> Callable[..., Any] | Literal["compiled"] | None:
        """Returns what a real GPU would run for this operator, or None to treat it like one of torch's own."""
        if not hasattr(func, "_schema") or func.namespace in _OF_TORCH:
            return None
        name = func.name()
        if kernel := self._kernels.get((name, "CPU" if place is None else "CUDA")):
            return kernel
        compiled = place is not None and torch._C._dispatch_has_kernel_for_dispatch_key(name, "CUDA")
        general = next((self._kernels[name, key] for key in _GENERAL if (name, key) in self._kernels), None)
        return general if place is None or (general and not compiled) else "compiled"


@functools.cache
def only_calls_torch(name: str, kernel: Any) -> bool:
    """An operator that only calls torch can be skipped, even if it reads values, as a loop over experts does."""
    if not hasattr(kernel, "__wrapped__"):
        return False
    defined = getattr(torch._library.custom_ops.OPDEFS.get(name), "_backend_fns", {})
    wrapper = defined.get("cuda") or defined.get(None)
    function = inspect.getclosurevars(inspect.unwrap(wrapper)).nonlocals.get("fn") if wrapper else kernel.__wrapped__
    found = Consequences().of_operator(function)
    return not (found.may_launch or found.changed or found.files)
