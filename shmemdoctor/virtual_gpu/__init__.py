"""Makes torch and Triton believe in a GPU. Its tensors are CPU tensors that claim to be `cuda`."""

import contextlib
import ctypes
import functools
import os
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.overrides import _get_current_function_mode_stack
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

from shmemdoctor.examination.context import Context
from shmemdoctor.languages.interface import CapturedLaunch
from shmemdoctor.model import Launch
from shmemdoctor.program.recorder import BackgroundExaminers
from shmemdoctor.program.rounds import Round
from shmemdoctor.system.monkeypatches import Monkeypatches
from shmemdoctor.system.startup.sitecustomize import GPU_LISTS, HIDDEN, NO_GPUS
from shmemdoctor.tensors import marks
from shmemdoctor.virtual_gpu import (
    budget,
    distributed,
    drivers,
    extensions,
    kernel_runs,
    precompiled,
    serving,
    torch_cuda,
)
from shmemdoctor.virtual_gpu.autocast import through_autocast, watch_autocast
from shmemdoctor.virtual_gpu.functions import Functions, placing
from shmemdoctor.virtual_gpu.library_types import keep_wrappers_on_host
from shmemdoctor.virtual_gpu.operators import Operators
from shmemdoctor.virtual_gpu.reads import Reads
from shmemdoctor.virtual_gpu.saved_values import FileWatcher, keep_marks_on_storages
from shmemdoctor.virtual_gpu.torch_compile import follow_torch_compile
from shmemdoctor.virtual_gpu.torchscript import watch_torchscript
from shmemdoctor.virtual_gpu.transformers_shims import follow_transformers


def answer_for_device(patches: Monkeypatches, context: Context) -> None:
    """Makes torch and the languages describe the device when asked. That is enough to compile for it."""
    for language in context.languages.values():
        language.pretend(patches, context.device)
    torch_cuda.answer_in_torch(patches, context.device, context.gpus)


def hide_real_gpus(patches: Monkeypatches) -> None:
    """Only the driver finds no GPU. The script and its children still have their own value in `os.environ`."""
    put = os.putenv

    def change(original: Any, name: Any, *value: Any) -> None:
        if os.fsdecode(name) in GPU_LISTS:
            put(HIDDEN + os.fsdecode(name), "".join(f"={os.fsdecode(one)}" for one in value))
        else:
            original(name, *value)

    for name in GPU_LISTS:
        put(name, NO_GPUS)
        put(HIDDEN + name, f"={os.environ[name]}" if name in os.environ else "")
    for function in ("putenv", "unsetenv"):
        patches.wrap(os, function, change)


class VirtualGpu:
    def __init__(self, context: Context, round_: Round, reads: Reads) -> None:
        self._context, self._round, self._reads = context, round_, reads
        self._functions = Functions(context, reads)
        self._operators = Operators(context, reads, self._entered)
        self._kernels = kernel_runs.Kernels(context, round_, reads)
        self._files = FileWatcher(context, round_, reads)
        self._examiners = BackgroundExaminers(context, round_)

    def install(self, patches: Monkeypatches) -> None:
        """Applies every patch. Where two wrap one function, as with ctypes, the later one is called first."""
        context, reads = self._context, self._reads
        hide_real_gpus(patches)
        answer_for_device(patches, context)
        watch_autocast(patches, context)
        drivers.answer_through_ctypes(patches, context)
        drivers.answer_through_bindings(patches, context)
        extensions.watch_gpu_libraries(patches, context)
        extensions.watch_compiled_calls(patches, context)
        precompiled.watch_libraries(patches)
        precompiled.skip_builds(patches, context, reads)
        serving.follow_engines(patches, self._round, reads)
        watch_torchscript(patches, context)
        kernel_runs.watch_addresses(patches, reads)
        distributed.run_groups_on_gloo(patches, reads)
        keep_marks_on_storages(patches, reads)
        keep_wrappers_on_host(patches)
        self._files.watch_files(patches)
        follow_transformers(patches, reads)
        self._operators.custom.watch_registrations(patches)
        self._switch_on(patches)
        follow_torch_compile(patches, context, self._entered)

    def examine(self, index: int, launch: CapturedLaunch) -> None:
        self._examiners.examine(index, launch)

    def execute(self, index: int, launch: CapturedLaunch) -> None:
        if not self._is_active():
            message = f"{launch.name} is launched from code that torch runs outside the virtual GPU"
            advice = "it may be specialized otherwise on a real one"
            self._context.gap("outside-virtual-gpu", message, self._context.sites.here(), advice)
        with self._context.blame():
            self._kernels.execute(launch)

    def findings(self, index: int) -> Launch | None:
        return None  # nothing is loaded, so the script can go on as it is

    def renew(self) -> None:
        """Each test gets the allowances of a script, so that its result does not depend on those before it."""
        self._operators.budget = budget.Budget()
        self._reads.forecast.renew()

    def _switch_on(self, patches: Monkeypatches) -> None:
        """Keeps the modes on wherever the script's code runs: in threads, in backward and in hooks."""
        patches.wrap(threading.Thread, "_bootstrap_inner", self._in_thread)
        variable = torch.autograd.Variable
        patches.set(variable, "_execution_engine", _Engine(variable._execution_engine, self._entered))
        patches.wrap(torch._C._autograd, "_push_saved_tensors_default_hooks", self._with_hooks)
        if not hasattr(torch.utils._python_dispatch.TorchDispatchMode, "supports_higher_order_operators"):
            patches.wrap(torch._ops.HigherOrderOperator, "dispatch", _dispatch_with_rule)

        def enter(_: object = None) -> int:
            patches.enter_context(through_autocast())
            patches.enter_context(self._entered())
            return 0

        enter()
        if threading.current_thread() is not threading.main_thread():  # which a child may import torch in
            self._pending = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_void_p)(enter)
            ctypes.pythonapi.Py_AddPendingCall(self._pending, None)

    def _is_active(self) -> bool:
        return any(mode is self._functions for mode in _get_current_function_mode_stack())

    @contextlib.contextmanager
    def _entered(self, *, functions: bool = True) -> Iterator[None]:
        """The modes are pushed directly, since `with mode` would tell torch that a program is being traced."""
        with contextlib.ExitStack() as stack:
            if functions and not self._is_active():
                stack.enter_context(torch._C._EnableTorchFunction())
                stack.enter_context(self._functions)
            if not any(mode is self._operators for mode in _get_current_dispatch_mode_stack()):
                torch._C._push_on_torch_dispatch_stack(self._operators)
                stack.callback(torch.utils._python_dispatch._pop_mode)
            yield

    def _with_hooks(self, push: Any, *hooks: Any) -> None:
        """Checkpointing and offloading look at saved tensors from inside an operator."""
        push(*(functools.partial(self._call, hook) for hook in hooks))

    def _call(self, function: Any, *args: Any) -> Any:
        with self._entered():
            return function(*args)

    def _in_thread(self, run: Any, thread: threading.Thread) -> None:
        with through_autocast(), self._entered():
            run(thread)


class _Engine:
    """`backward` is itself a torch function, so torch switches the mode off while it runs."""

    def __init__(self, engine: Any, entered: Callable[[], Any]) -> None:
        self._engine, self._entered = engine, entered

    def run_backward(self, *args: Any, **kwargs: Any) -> Any:
        place = marks.first_place(marks.storages_in((*args, *kwargs.values())))
        with self._entered(), placing(place):
            return self._engine.run_backward(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._engine, name)


def _dispatch_with_rule(dispatch: Any, operator: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Before torch 2.9, each higher-order operator must be told of each mode."""
    operator.python_key_table[Operators] = lambda mode, *a, **k: mode.__torch_dispatch__(operator, (), a, k)
    return dispatch(operator, *args, **kwargs)
