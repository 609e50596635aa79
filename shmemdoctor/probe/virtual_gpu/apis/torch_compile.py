"""`torch.compile` makes its GPU kernels only on a real GPU, so here it runs eagerly and leaves a gap."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch

from shmemdoctor.examination.context import Context
from shmemdoctor.hooks.monkeypatches import Monkeypatches
from shmemdoctor.source import sites

_WITHOUT_KERNELS = ("eager", "aot_eager")


def install(patches: Monkeypatches, context: Context) -> None:
    def report(site: str, what: str = "torch.compile") -> None:
        message = f"{what} generates kernels that only exist on a real GPU"
        context.gap("torch-compile", message, site, "check the script without it, or on a GPU with --execute")

    def compile_(model: Any = None, **options: Any) -> Any:
        if model is None:
            return functools.partial(compile_, **options)
        caller = next(sites.frames()).f_code.co_filename
        if options.get("disable") or (options.get("backend") in _WITHOUT_KERNELS and not sites.is_machinery(caller)):
            return model
        # Reported when it is called: libraries decorate functions that a script never uses.
        on_call = functools.partial(report, context.sites.here())
        return _compiled_module(model, on_call) if isinstance(model, torch.nn.Module) else _compiled(model, on_call)

    def watch(name: str, what: str) -> Callable[[Any], None]:
        def reporting(original: Any, *args: Any, **kwargs: Any) -> Any:
            report(context.sites.here(), what)
            return original(*args, **kwargs)

        return lambda module: patches.wrap(module, name, reporting)

    patches.set(torch, "compile", compile_)
    patches.wrap(torch.jit, "script", _script)
    patches.when_imported("torch._inductor.compile_fx", watch("compile_fx", "Inductor"))
    patches.when_imported("torch._dynamo", lambda module: patches.set(module, "optimize", optimize))

    def optimize(backend: Any = "inductor", **options: Any) -> Any:
        return compile_(backend=backend, disable=options.get("disable"))


def _script(script: Any, obj: Any, *args: Any, **kwargs: Any) -> Any:
    """A function stays Python, since TorchScript would see that its tensors are on the CPU."""
    if inspect.isfunction(obj):
        return obj
    return script(obj, *args, **({} if args else {"_frames_up": 2}) | kwargs)


def _compiled(function: Any, on_call: Callable[[], None]) -> Any:
    @functools.wraps(function)
    def eager(*args: Any, **kwargs: Any) -> Any:
        on_call()
        return function(*args, **kwargs)

    return eager


def _compiled_module(module: Any, on_call: Callable[[], None]) -> Any:
    class OptimizedModule(torch.nn.Module):  # type: ignore[misc]
        def __init__(self) -> None:
            super().__init__()
            self._orig_mod = module

        def forward(self, *args: Any, **kwargs: Any) -> Any:
            on_call()
            return module(*args, **kwargs)

        def __getattr__(self, name: str) -> Any:
            return module if name == "_orig_mod" and self._modules else getattr(module, name)

    return OptimizedModule()
