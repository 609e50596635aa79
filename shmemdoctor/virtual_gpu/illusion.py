"""Keeps the virtual GPU switched on wherever the script's code runs: in threads, in backward, in custom operators."""

import contextlib
import ctypes
import functools
import threading
from collections.abc import Iterator
from typing import Any

import torch
from torch.overrides import _get_current_function_mode_stack
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

from shmemdoctor.examination.context import Context
from shmemdoctor.system.monkeypatches import Monkeypatches
from shmemdoctor.tensors import marks
from shmemdoctor.virtual_gpu import torch_features
from shmemdoctor.virtual_gpu.functions import Functions, placing
from shmemdoctor.virtual_gpu.operators import Operators
from shmemdoctor.virtual_gpu.reads import Reads


class Illusion:
    def __init__(self, context: Context, reads: Reads) -> None:
        self._functions = Functions(context, reads)
        self.operators = Operators(context, reads, self.entered)

    def install(self, patches: Monkeypatches) -> None:
        patches.wrap(threading.Thread, "_bootstrap_inner", self._in_thread)
        variable = torch.autograd.Variable
        patches.set(variable, "_execution_engine", _Engine(variable._execution_engine, self))
        patches.wrap(torch._C._autograd, "_push_saved_tensors_default_hooks", self._with_hooks)
        self.operators.custom.install(patches)
        if not hasattr(torch.utils._python_dispatch.TorchDispatchMode, "supports_higher_order_operators"):
            patches.wrap(torch._ops.HigherOrderOperator, "dispatch", _dispatch_with_rule)

        def enter(_: object = None) -> int:
            patches.enter_context(torch_features.routed())
            patches.enter_context(self.entered())
            return 0

        enter()
        if threading.current_thread() is not threading.main_thread():  # which a child may import torch in
            self._pending = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_void_p)(enter)
            ctypes.pythonapi.Py_AddPendingCall(self._pending, None)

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

    def _with_hooks(self, push: Any, *hooks: Any) -> None:
        """Checkpointing and offloading look at saved tensors from inside an operator."""
        push(*(functools.partial(self._call, hook) for hook in hooks))

    def _call(self, function: Any, *args: Any) -> Any:
        with self.entered():
            return function(*args)

    def _in_thread(self, run: Any, thread: threading.Thread) -> None:
        with torch_features.routed(), self.entered():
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


def _dispatch_with_rule(dispatch: Any, operator: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Before torch 2.9, each higher-order operator must be told of each mode."""
    operator.python_key_table[Operators] = lambda mode, *a, **k: mode.__torch_dispatch__(operator, (), a, k)
    return dispatch(operator, *args, **kwargs)
