"""Runs the operators that libraries register. Torch calls them with the virtual GPU switched off."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from shmemdoctor.examination.context import Context
from shmemdoctor.hooks.monkeypatches import Monkeypatches
from shmemdoctor.probe.virtual_gpu.apis import extensions
from shmemdoctor.tensors import marks
from shmemdoctor.tensors.lazy import lazy_like, on_meta

_GENERAL = ("", "CompositeExplicitAutograd", "CompositeImplicitAutograd", "CompositeExplicitAutogradNonFunctional")
_OF_TORCH = ("aten", "prim", "prims", "profiler", "c10d", "_c10d_functional", "inductor", "quantized", "torchvision")


class CustomOps:
    def __init__(self, context: Context, reentered: Callable[[], Any]) -> None:
        self._context, self._reentered = context, reentered
        self._kernels: dict[tuple[str, str], Callable[..., Any]] = {}

    def install(self, patches: Monkeypatches) -> None:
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

    def kernel_for(self, func: Any, place: int | None) -> Callable[..., Any] | None:
        """Returns what a real GPU would run for this operator, or None to treat it like one of torch's own."""
        if not hasattr(func, "_schema") or func.namespace in _OF_TORCH:
            return None
        name = func.name()
        if kernel := self._kernels.get((name, "CPU" if place is None else "CUDA")):
            return kernel
        compiled = place is not None and torch._C._dispatch_has_kernel_for_dispatch_key(name, "CUDA")
        general = next((self._kernels[name, key] for key in _GENERAL if (name, key) in self._kernels), None)
        if place is None or (general and not compiled):
            return general
        return functools.partial(self._call_extension, func, place)

    def _call_extension(self, func: Any, place: int, *args: Any, **kwargs: Any) -> Any:
        extensions.report_call(self._context, func.name())
        # Going on with results of the right shape still shows the Triton kernels that follow.
        result = lazy_like(on_meta(func, args, kwargs)) if func._schema.returns else None
        origin = marks.Origin(func.name(), func.name(), "it is compiled CUDA code")
        for storage in marks.storages_in([result]):
            marks.set_place(storage, place)
            marks.add_origins(storage, frozenset([origin]))
        return result
