"""Keeps the virtual GPU switched on wherever the script's code runs: in threads, in backward, in custom operators."""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

import torch
from torch.overrides import _get_current_function_mode_stack
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

from shmemdoctor.examination.context import Context
from shmemdoctor.hooks.monkeypatches import Monkeypatches
from shmemdoctor.probe.virtual_gpu.apis import autocast
from shmemdoctor.probe.virtual_gpu.functions import Functions, placing
from shmemdoctor.probe.virtual_gpu.operators import Operators
from shmemdoctor.probe.virtual_gpu.reads import Reads
from shmemdoctor.tensors import marks


class Illusion:
    def __init__(self, context: Context, reads: Reads) -> None:
        self._functions = Functions(context, reads)
        self.operators = Operators(context, reads, self.entered)

    def install(self, patches: Monkeypatches) -> None:
        patches.wrap(threading.Thread, "_bootstrap_inner", self._in_thread)
        variable = torch.autograd.Variable
        patches.set(variable, "_execution_engine", _Engine(variable._execution_engine, self))
        self.operators.custom.install(patches)
        patches.enter_context(autocast.routed())
        patches.enter_context(self.entered())

    def is_active(self) -> bool:
        return any(mode is self._functions for mode in _get_current_function_mode_stack())

    @contextlib.contextmanager
    def entered(self, *, functions: bool = True) -> Iterator[None]:
        """The modes are pushed directly, since `with mode` would tell torch that a program is being traced."""
        with contextlib.ExitStack() as stack:
            if functions and not self.is_active():
                stack.enter_context(torch._C._EnableTorchFunction())
                stack.enter_context(self._functions)
            if not any(mode is self.operators for mode in _get_current_dispatch_mode_stack()):
                torch._C._push_on_torch_dispatch_stack(self.operators)
                stack.callback(torch.utils._python_dispatch._pop_mode)
            yield

    def _in_thread(self, run: Any, thread: threading.Thread) -> None:
        with autocast.routed(), self.entered():
            run(thread)


class _Engine:
    """`backward` is itself a torch function, so torch switches the mode off while it runs."""

    def __init__(self, engine: Any, illusion: Illusion) -> None:
        self._engine, self._illusion = engine, illusion

    def run_backward(self, *args: Any, **kwargs: Any) -> Any:
        place = marks.first_place(marks.storages_in((*args, *kwargs.values())))
        with self._illusion.entered(), placing(place):
            return self._engine.run_backward(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._engine, name)
