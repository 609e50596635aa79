"""Keeps the virtual GPU switched on wherever the script's code runs: in threads, backward, hooks and TorchScript."""

import contextlib
import ctypes
import functools
import inspect
import re
import threading
from collections.abc import Iterator
from typing import Any

import torch
from torch.overrides import _get_current_function_mode_stack
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack
from torch.utils._pytree import tree_leaves

from shmemdoctor.examination.context import Context
from shmemdoctor.source import sites
from shmemdoctor.system.monkeypatches import Monkeypatches
from shmemdoctor.tensors import marks
from shmemdoctor.virtual_gpu import autocast
from shmemdoctor.virtual_gpu.functions import Functions, placing
from shmemdoctor.virtual_gpu.operators import Operators
from shmemdoctor.virtual_gpu.reads import Reads

_QUESTIONS = ("prim::is_cuda", "prim::is_cpu", "aten::get_device", "prim::device")
_LOOKS_AT_A_DEVICE = ("prim::type", "prim::index", "aten::str", "aten::eq", "aten::ne")


class Illusion:
    def __init__(self, context: Context, reads: Reads) -> None:
        self._functions = Functions(context, reads)
        self.operators = Operators(context, reads, self.entered)

    def switch_on(self, patches: Monkeypatches) -> None:
        patches.wrap(threading.Thread, "_bootstrap_inner", self._in_thread)
        variable = torch.autograd.Variable
        patches.set(variable, "_execution_engine", _Engine(variable._execution_engine, self))
        patches.wrap(torch._C._autograd, "_push_saved_tensors_default_hooks", self._with_hooks)
        if not hasattr(torch.utils._python_dispatch.TorchDispatchMode, "supports_higher_order_operators"):
            patches.wrap(torch._ops.HigherOrderOperator, "dispatch", _dispatch_with_rule)

        def enter(_: object = None) -> int:
            patches.enter_context(autocast.routed())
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


def _dispatch_with_rule(dispatch: Any, operator: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Before torch 2.9, each higher-order operator must be told of each mode."""
    operator.python_key_table[Operators] = lambda mode, *a, **k: mode.__torch_dispatch__(operator, (), a, k)
    return dispatch(operator, *args, **kwargs)


def watch_torchscript(patches: Monkeypatches, context: Context) -> None:
    """TorchScript sees that its tensors are on the CPU. So a function is left as Python, and a module must not ask."""

    def call(original: Any, code: Any, *args: Any, **kwargs: Any) -> Any:
        place = marks.first_place(marks.storages_in(tree_leaves((args, kwargs))))
        if place is None:
            return original(code, *args, **kwargs)
        if _asks_for_the_device(code):
            message = f"TorchScript's {code.name} asks where a tensor is, and is told that it is on the CPU"
            context.gap("unsupported", message, context.sites.here(), "check the module without scripting it")
        with placing(place):  # for what it makes with `device=x.device`
            return original(code, *args, **kwargs)

    patches.wrap(torch.jit, "script", _script)
    for kind in (torch._C.ScriptMethod, torch._C.ScriptFunction):
        patches.wrap(kind, "__call__", call)


def _script(script: Any, obj: Any, *args: Any, **kwargs: Any) -> Any:
    if inspect.isfunction(obj) and "is_scripting" not in obj.__code__.co_names:
        return obj
    if not args:
        kwargs.setdefault("_frames_up", 2)
    return script(obj, *args, **kwargs)


@functools.lru_cache(maxsize=256)
def _asks_for_the_device(code: Any) -> bool:
    graph = code.inlined_graph  # which must outlive its nodes
    return any(_is_a_choice(node) for kind in _QUESTIONS for node in graph.findAllNodes(kind))


def _is_a_choice(node: Any) -> bool:
    """Torch's own modules only choose between its own kernels."""
    path = re.search(r'File "(/.+?)"', node.sourceRange())
    if path and sites.is_machinery(path[1]):
        return False
    return node.kind() != "prim::device" or any(_compares(use.user) for use in node.output().uses())


def _compares(node: Any) -> bool:
    """Two tensors that are on one device are so here too."""
    is_between_tensors = [one.node().kind() for one in node.inputs()] == ["prim::device"] * 2
    return node.kind() in _LOOKS_AT_A_DEVICE and not is_between_tensors
