"""Lets `torch.compile` run on the virtual GPU. Whatever keeps it from compiling as on a real one becomes a gap.

Dynamo traces fake CUDA tensors, and does not see the virtual GPU's own machinery. The Python that Inductor generates
then runs on virtual tensors, with nothing timed.
"""

import contextlib
import functools
import re
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from shmemdoctor.examination.context import Context
from shmemdoctor.made_up.floats import unwatched, watch_compiled_code
from shmemdoctor.made_up.timed import timer
from shmemdoctor.program.script import summary_of
from shmemdoctor.source import sites
from shmemdoctor.source.sites import user_frame
from shmemdoctor.system.monkeypatches import Monkeypatches
from shmemdoctor.tensors import marks
from shmemdoctor.tensors.torch_internals import TorchHooks, lack_of, obstacle_to
from shmemdoctor.virtual_gpu import fake_cuda
from shmemdoctor.virtual_gpu.extensions import NO_GPU
from shmemdoctor.virtual_gpu.functions import Functions
from shmemdoctor.virtual_gpu.torch_cuda import Properties

_ENTRY = "torch._dynamo.convert_frame:CatchErrorsWrapper.__call__"
_STATE = "torch._dynamo.variables.torch_function:SymbolicTorchFunctionState"
_OPTIMIZER = "torch._dynamo.variables.optimizer:OptimizerVariable"
_USED_IN_TRACING = (
    f"{_STATE}._pop_mode_for_inlining",
    "torch._C._dynamo.guards:GuardManager.add_lambda_guard",
    "torch._dynamo.guards:GuardBuilder.get_guard_manager",
    "torch._dynamo.types:ConvertFrameReturn",
    "torch._dynamo.types:FrameExecStrategy",
    "torch._dynamo.utils:common_constant_types",
    "torch._inductor.compile_fx:compile_fx",
    "torch._inductor.compile_fx:_compile_fx_inner",
)
_RESTARTS = ("Unsupported", "RestartAnalysis", "SkipFrame", "UserError", "UncapturedHigherOrderOpError")
_ON_HOST = marks.Origin("inductor-cpp", "a kernel that Inductor made for the CPU", "it is compiled C++")
_ADVICE = "check it on a GPU with --execute"


def follow_torch_compile(patches: Monkeypatches, context: Context, entered: Callable[[], Any]) -> None:
    """Nothing is patched until the script loads Dynamo, which takes seconds. Any of these may import the others."""
    follower = _CompileFollower(patches, context, entered)
    patches.when_imported("torch._dynamo", follower.watch_dynamo)
    patches.wrap_when_imported("torch._dynamo.aot_compile", "aot_compile_fullgraph", follower.compile_frame)
    patches.when_imported("torch._inductor.compile_fx", follower.watch_inductor)
    patches.when_imported("torch._inductor.cudagraph_trees", follower.watch_graph_trees)
    patches.when_imported("torch.export._trace", follower.watch_export)
    patches.when_imported("helion.runtime.kernel", lambda _: follower.prepare())  # it traces without Dynamo


class _CompileFollower:
    def __init__(self, patches: Monkeypatches, context: Context, entered: Callable[[], Any]) -> None:
        self._patches, self._context, self._entered = patches, context, entered

    def watch_dynamo(self, dynamo: Any) -> None:
        if lack := lack_of([_ENTRY]):
            dynamo.config.disable = True
            self._patches.wrap(dynamo, "optimize", functools.partial(self._unseen, lack))
            return
        self._patches.wrap(dynamo.convert_frame.CatchErrorsWrapper, "__call__", self._convert)

    def watch_inductor(self, module: ModuleType) -> None:
        """A script's own calls reach Inductor without a frame."""
        self._wrap_present(module, compile_fx=self._compile_graph, _compile_fx_inner=self._lower)

    def watch_export(self, module: ModuleType) -> None:
        self._wrap_present(module, _export=self._lower, _export_for_training=self._lower)

    def watch_graph_trees(self, module: ModuleType) -> None:
        """Graph trees need CUDA's allocator. The `cudagraphs` backend launches the same kernels without them."""
        self._patches.set(module, "cudagraphify_impl", lambda model, *_, **__: functools.partial(model))

    def prepare(self) -> str | None:
        """Applies the remaining hooks, once. Returns what keeps graphs from being compiled for the GPU, if anything."""
        return self._obstacle

    def _wrap_present(self, module: ModuleType, **wrappers: Callable[..., Any]) -> None:
        for name, wrapper in wrappers.items():
            if hasattr(module, name):
                self._patches.wrap(module, name, wrapper)

    @functools.cached_property
    def _tracing_obstacle(self) -> str | None:
        """Applies the hooks without which Dynamo cannot trace at all, or says why not."""
        wrapped: dict[str, Callable[..., Any]] = {
            "torch._dynamo.convert_frame:_compile": self.compile_frame,
            "torch._dynamo.exc:Unsupported.__init__": self._break_graph,
            f"{_OPTIMIZER}._set_capturable": self._run_for_real,
            f"{_OPTIMIZER}.call_method": self._run_for_real,
            "torch._dynamo.variables.functions:invoke_and_store_as_constant": self._run_for_real,
            f"{_STATE}.call_torch_function_mode": _call_mode,
            "torch._dynamo.guards:GuardBuilder.TENSOR_MATCH": _match_tensor,
            # Dynamo traces through a watcher to the function that it knows. One that came later would fail its guards.
            "torch._dynamo.trace_rules:load_object": lambda load, name: unwatched(load(name)),
        }
        replaced = {f"{_STATE}.in_torch_function_mode": lambda state: not all(map(_is_ours, state.mode_stack))}
        hooks = TorchHooks(wrapped, replaced, _USED_IN_TRACING)
        if obstacle := obstacle_to(hooks.names):
            return obstacle
        hooks.apply(self._patches)
        torch._dynamo.utils.common_constant_types.add(Properties)
        watch_compiled_code()
        return None

    @functools.cached_property
    def _obstacle(self) -> str | None:
        """Applies the hooks without which tensors are traced as the CPU's and graphs run eagerly, or says why not."""
        hooks = _hooks_for_generated_code(self._context)
        obstacle = (
            self._tracing_obstacle
            or lack_of([*fake_cuda.hooks().names, *hooks.names])
            or self._context.languages["inductor"].obstacle()
            or fake_cuda.allow_fake_cuda(self._patches)
        )
        if not obstacle:
            hooks.apply(self._patches)
            self._patches.set(torch._C._dynamo.guards, "_empty_strided_cpu_pinned", _allocator("cpu", pin_memory=True))
        return obstacle

    def _unseen(self, reason: str, optimize: Any, *args: Any, **kwargs: Any) -> Any:
        self._gap(reason)
        return optimize(*args, **kwargs)

    def _run_for_real(self, run: Any, *args: Any, **kwargs: Any) -> Any:
        """Dynamo runs some of the script's code in the middle of a trace, where it has switched every mode off."""
        is_traced = run.__name__ == "call_method" and args[2] != "_init_group"
        with contextlib.nullcontext() if is_traced else self._entered():
            return run(*args, **kwargs)

    def _convert(self, convert: Any, wrapper: Any, frame: Any, *args: Any, **kwargs: Any) -> Any:
        dynamo = torch._dynamo
        if self._tracing_obstacle:
            if not (dynamo.config.disable or dynamo.trace_rules.check(frame.f_code)):
                self._gap(self._tracing_obstacle)
            with dynamo.config.patch(disable=True):
                return convert(wrapper, frame, *args, **kwargs)
        if sites.is_own(frame.f_code.co_filename):
            skip = dynamo.types.FrameAction.SKIP
            return dynamo.types.ConvertFrameReturn(frame_exec_strategy=dynamo.types.FrameExecStrategy(skip, skip))
        return convert(wrapper, frame, *args, **kwargs)

    def compile_frame(self, compile_: Any, *args: Any, **kwargs: Any) -> Any:
        """The script may have told Dynamo to suppress errors, so each is reported here."""
        try:
            with self._compiling():
                return compile_(*args, **kwargs)
        except Exception as error:
            if not _is_expected(error):
                self._gap(f"it failed with {summary_of(error):.300}")
            raise

    def _break_graph(self, initialise: Any, error: Exception, *args: Any, **kwargs: Any) -> None:
        initialise(error, *args, **kwargs)
        stack = getattr(error, "real_stack", None) or ()
        own = [entry for entry in stack if sites.is_own(entry.filename) and entry.name != "watching"]
        if own or NO_GPU.search(str(error)) or sites.names_own(str(error)):
            self._gap(f"Dynamo cannot trace the virtual GPU here: {str(error).strip().splitlines()[0]:.200}")

    def _compile_graph(self, compile_: Any, graph: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        obstacle = self.prepare()
        if not (obstacle or marks.thread.compiling):
            obstacle = "Inductor is called without torch.compile"
        if obstacle:
            self._gap(obstacle)
        if obstacle or not _uses_gpu(graph):  # Inductor's code for the CPU would escape the marks
            return graph.forward
        try:
            with self._entered():
                return compile_(graph, inputs, *args, **kwargs)
        except Exception as error:
            if isinstance(error, torch._dynamo.exc.exceptions_allowed_to_be_fallback):  # the graph then runs eagerly
                self._gap(f"it gave up a graph over {summary_of(error):.300}")
            if _is_expected(error):
                raise
            self._gap(f"it failed with {summary_of(error):.300}")
            return graph.forward

    def _lower(self, lower: Any, *args: Any, **kwargs: Any) -> Any:
        """A backward graph is compiled when it is first run, and an export needs no frame."""
        with self._compiling(), self._entered():
            return lower(*args, **kwargs)

    @contextlib.contextmanager
    def _compiling(self) -> Iterator[None]:
        before = marks.thread.compiling
        marks.thread.compiling = True
        try:
            self.prepare()
            yield
        finally:
            marks.thread.compiling = before

    def _gap(self, reason: str) -> None:
        message = f"the kernels of torch.compile were not seen, since {reason}"
        self._context.gap("torch-compile", message, self._context.sites.here(), _ADVICE)


def _is_expected(error: Exception) -> bool:
    """Tells whether the error is Dynamo's control flow, or an overflow that is given to a script that catches it."""
    inner = getattr(error, "inner_exception", error)
    is_restart = any(kind.__name__ in _RESTARTS for kind in type(inner).__mro__)
    falls_back = isinstance(inner, torch._dynamo.exc.exceptions_allowed_to_be_fallback)
    return is_restart or falls_back or "out of resource: " in str(error)


def _uses_gpu(graph: Any) -> bool:
    values = tree_leaves([node.meta.get("example_value", node.meta.get("val")) for node in graph.graph.nodes])
    tensors = marks.tensors_in(values)
    return not tensors or any(tensor.device.type == "cuda" for tensor in tensors)


def _is_ours(mode: Any) -> bool:
    return type(mode.value) is Functions


def _call_mode(call: Any, state: Any, tx: Any, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
    """The virtual GPU's mode stays in Dynamo's picture of the stack, which compiled code may write back."""
    if not _is_ours(state.mode_stack[-1]):
        return call(state, tx, function, types, args, kwargs)
    with state._pop_mode_for_inlining():
        return function.call_function(tx, list(args), kwargs)


def _match_tensor(match: Any, builder: Any, guard: Any, value: Any = None) -> None:
    """Makes Dynamo's guard for a tensor tell the host from each GPU."""
    match(builder, guard, value)
    tensor = value() if callable(value) else value
    if tensor is None:
        takes_name = "name" in type(builder).get.__code__.co_varnames[:2]  # newer ones take the guard itself
        tensor = builder.get(guard.name if takes_name else guard)
    place, add = marks.place_of(tensor), builder.get_guard_manager(guard).add_lambda_guard
    stack = [None] if "arg2" in add.__doc__ else []  # newer ones take the user's stack too
    add(lambda other: marks.place_of(other) == place, [f"{guard.name} is on the same device"], *stack)


def _hooks_for_generated_code(context: Context) -> TorchHooks:
    replaced = {
        "torch._C._dynamo.guards:_empty_strided_cuda": _allocator("cuda"),
        "torch._C._dynamo.guards:_empty_strided_cpu": _allocator("cpu"),
        "torch._dynamo.device_interface:CudaInterface.get_raw_stream": staticmethod(lambda _: 0),
        "torch._inductor.async_compile:AsyncCompile.cpp_pybinding": _host_kernel,
        "torch._inductor.compile_fx:cudagraphify": lambda model, *_, **__: model,
        # The real one asks nvidia-smi for the clock. Padding would add only elementwise copies.
        "torch._inductor.fx_passes.pad_mm:is_mm_compute_bound": lambda *_: False,
        "torch._inductor.runtime.benchmarking:benchmarker.benchmark_gpu": functools.partial(_not_timed, context),
    }
    return TorchHooks({"torch._C._dynamo.guards:assert_size_stride": _restride}, replaced)


def _allocator(device: str, *, pin_memory: bool = False) -> Callable[..., Any]:
    def empty(size: Any, stride: Any, dtype: Any) -> Any:
        return torch.empty_strided(size, stride, dtype=dtype, device=device, pin_memory=pin_memory)

    return empty


def _restride(check: Any, tensor: Any, size: Any, stride: Any, *name: Any) -> None:
    """The CPU's version of an operator may lay its result out otherwise than CUDA's."""
    try:
        check(tensor, size, stride, *name)
    except AssertionError:
        if tuple(tensor.shape) != tuple(size) or 0 in stride:
            raise
        tensor.data = torch.empty_strided(size, stride, dtype=tensor.dtype, device=tensor.device).copy_(tensor.data)


def _host_kernel(_: Any, types: list[str], _source: str) -> Callable[..., None]:
    def kernel(*arguments: Any) -> None:
        written = (one for one, kind in zip(arguments, types, strict=True) if re.fullmatch(r"(?!const).*\*", kind))
        for storage in marks.storages_in(written):
            marks.add_origins(storage, frozenset([_ON_HOST]))

    return kernel


def _not_timed(context: Context, function: Callable[[], object], *_: Any, **__: Any) -> float:
    """Whatever is timed runs once, so that its kernels are seen."""
    if marks.thread.compiling:
        message = "Inductor times something as it compiles, so the kernels that it goes on to generate are not known"
        context.gap("decided-by-timing", message, context.sites.here(), _ADVICE)
    else:
        timer.time_once(function, user_frame())
    return 1.0
