"""Stands where Dynamo is handed a frame. Whatever keeps it from compiling as on a real GPU becomes a gap.

Hides the virtual GPU's own machinery from Dynamo, and makes its guards tell the host from a GPU.

Lets the Python that Inductor generates run on virtual tensors, with nothing timed.
"""

import contextlib
import functools
import pkgutil
import re
from collections.abc import Callable, Iterator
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
from shmemdoctor.tensors.torch_internals import lack_of, obstacle_to
from shmemdoctor.virtual_gpu import fake_cuda
from shmemdoctor.virtual_gpu.functions import Functions
from shmemdoctor.virtual_gpu.libraries import NO_GPU
from shmemdoctor.virtual_gpu.torch_cuda import Properties

HOOKS = (
    "torch._C._dynamo.guards:_empty_strided_cuda",
    "torch._C._dynamo.guards:assert_size_stride",
    "torch._dynamo.device_interface:CudaInterface.get_raw_stream",
    "torch._inductor.async_compile:AsyncCompile.cpp_pybinding",
    "torch._inductor.compile_fx:cudagraphify",
    "torch._inductor.fx_passes.pad_mm:is_mm_compute_bound",
    "torch._inductor.runtime.benchmarking:benchmarker.benchmark_gpu",
)
_ON_HOST = marks.Origin("inductor-cpp", "a kernel that Inductor made for the CPU", "it is compiled C++")


def install(patches: Monkeypatches, context: Context) -> None:
    guards, inductor = torch._C._dynamo.guards, torch._inductor
    patches.set(guards, "_empty_strided_cuda", functools.partial(_empty, "cuda"))
    for name in ("_empty_strided_cpu", "_empty_strided_cpu_pinned"):
        patches.set(guards, name, functools.partial(_empty, "cpu", pin_memory=name.endswith("pinned")))
    patches.wrap(guards, "assert_size_stride", _restride)
    patches.set(torch._dynamo.device_interface.CudaInterface, "get_raw_stream", staticmethod(lambda _: 0))
    patches.set(inductor.compile_fx, "cudagraphify", lambda model, *_, **__: model)
    patches.set(inductor.async_compile.AsyncCompile, "cpp_pybinding", _host_kernel)
    patches.set(inductor.runtime.benchmarking.benchmarker, "benchmark_gpu", functools.partial(_not_timed, context))
    # The real one asks nvidia-smi for the clock. Padding would add only elementwise copies.
    patches.set(inductor.fx_passes.pad_mm, "is_mm_compute_bound", lambda *_: False)


def _empty(device: str, size: Any, stride: Any, dtype: Any, pin_memory: bool = False) -> Any:
    return torch.empty_strided(size, stride, dtype=dtype, device=device, pin_memory=pin_memory)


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
        context.gap("decided-by-timing", message, context.sites.here(), "check it on a GPU with --execute")
    else:
        timer.time_once(function, user_frame())
    return 1.0


_STATE = "torch._dynamo.variables.torch_function:SymbolicTorchFunctionState"
_OPTIMIZER = "torch._dynamo.variables.optimizer:OptimizerVariable"
# These run the script's code for real in the middle of a trace, where Dynamo has switched every mode off.
_RUN_FOR_REAL = (
    (_OPTIMIZER, "_set_capturable"),
    (_OPTIMIZER, "call_method"),
    ("torch._dynamo.variables:functions", "invoke_and_store_as_constant"),
)
TRACING_HOOKS = (
    *(f"{home}.{name}" for home, name in _RUN_FOR_REAL),
    f"{_STATE}.in_torch_function_mode",
    f"{_STATE}.call_torch_function_mode",
    f"{_STATE}._pop_mode_for_inlining",
    "torch._dynamo.guards:GuardBuilder.TENSOR_MATCH",
    "torch._dynamo.guards:GuardBuilder.get_guard_manager",
    "torch._dynamo.trace_rules:load_object",
    "torch._dynamo.utils:common_constant_types",
    "torch._C._dynamo.guards:GuardManager.add_lambda_guard",
)


def install_tracing(patches: Monkeypatches, entered: Callable[[], Any]) -> None:
    def on_virtual_gpu(run: Any, *args: Any, **kwargs: Any) -> Any:
        is_traced = run.__name__ == "call_method" and args[2] != "_init_group"
        with contextlib.nullcontext() if is_traced else entered():
            return run(*args, **kwargs)

    for home, name in _RUN_FOR_REAL:
        patches.wrap(pkgutil.resolve_name(home), name, on_virtual_gpu)
    state = torch._dynamo.variables.torch_function.SymbolicTorchFunctionState
    patches.set(state, "in_torch_function_mode", lambda self: not all(map(_is_ours, self.mode_stack)))
    patches.wrap(state, "call_torch_function_mode", _call_mode)
    patches.wrap(torch._dynamo.guards.GuardBuilder, "TENSOR_MATCH", _match_tensor)
    torch._dynamo.utils.common_constant_types.add(Properties)
    # Dynamo traces through a watcher to the function that it knows. One that came later would fail its guards.
    patches.wrap(torch._dynamo.trace_rules, "load_object", lambda load, name: unwatched(load(name)))
    watch_compiled_code()


def uses_gpu(graph: Any) -> bool:
    values = tree_leaves([node.meta.get("example_value", node.meta.get("val")) for node in graph.graph.nodes])
    tensors = marks.tensors_in(values)
    return not tensors or any(tensor.device.type == "cuda" for tensor in tensors)


def _is_ours(mode: Any) -> bool:
    return type(mode.value) is Functions


def _call_mode(call: Any, state: Any, tx: Any, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
    """The mode stays in Dynamo's picture of the stack, which compiled code may write back."""
    if not _is_ours(state.mode_stack[-1]):
        return call(state, tx, function, types, args, kwargs)
    with state._pop_mode_for_inlining():
        return function.call_function(tx, list(args), kwargs)


def _match_tensor(match: Any, builder: Any, guard: Any, value: Any = None) -> None:
    match(builder, guard, value)
    tensor = value() if callable(value) else value
    if tensor is None:
        tensor = builder.get(guard if _takes_guards() else guard.name)
    place, add = marks.place_of(tensor), builder.get_guard_manager(guard).add_lambda_guard
    stack = [None] if "arg2" in add.__doc__ else []  # newer ones take the user's stack too
    add(lambda other: marks.place_of(other) == place, [f"{guard.name} is on the same device"], *stack)


@functools.cache
def _takes_guards() -> bool:
    return "name" not in torch._dynamo.guards.GuardBuilder.get.__code__.co_varnames[:2]


_ENTRY = "torch._dynamo.convert_frame:CatchErrorsWrapper.__call__"
_HOOKS = (
    "torch._dynamo.convert_frame:_compile",
    "torch._dynamo.exc:Unsupported.__init__",
    "torch._dynamo.types:ConvertFrameReturn",
    "torch._dynamo.types:FrameExecStrategy",
    "torch._inductor.compile_fx:compile_fx",
    "torch._inductor.compile_fx:_compile_fx_inner",
)
_ADVICE = "check it on a GPU with --execute"
_RESTARTS = ("Unsupported", "RestartAnalysis", "SkipFrame", "UserError", "UncapturedHigherOrderOpError")


class Frames:
    def __init__(self, patches: Monkeypatches, context: Context, entered: Callable[[], Any]) -> None:
        self._patches, self._context, self._entered = patches, context, entered

    def watch_dynamo(self, dynamo: Any) -> None:
        if lack := lack_of([_ENTRY]):
            dynamo.config.disable = True
            self._patches.wrap(dynamo, "optimize", functools.partial(self._unseen, lack))
            return
        self._patches.wrap(dynamo.convert_frame.CatchErrorsWrapper, "__call__", self._convert)

    def _unseen(self, reason: str, optimize: Any, *args: Any, **kwargs: Any) -> Any:
        self._gap(reason)
        return optimize(*args, **kwargs)

    @functools.cached_property
    def _tracing_obstacle(self) -> str | None:
        """Without these, Dynamo cannot trace at all."""
        if obstacle := obstacle_to((*_HOOKS, *TRACING_HOOKS)):
            return obstacle
        self._patches.wrap(torch._dynamo.convert_frame, "_compile", self._compile_frame)
        self._patches.wrap(torch._dynamo.exc.Unsupported, "__init__", self._break_graph)
        install_tracing(self._patches, self._entered)
        return None

    @functools.cached_property
    def _obstacle(self) -> str | None:
        """Without these, it traces the tensors as the CPU's, and its graphs run eagerly."""
        if obstacle := self._tracing_obstacle or lack_of((*fake_cuda.HOOKS, *HOOKS)):
            return obstacle
        if obstacle := self._context.languages["inductor"].obstacle() or fake_cuda.install(self._patches):
            return obstacle
        install(self._patches, self._context)
        return None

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

    def _compile_frame(self, compile_: Any, *args: Any, **kwargs: Any) -> Any:
        """The script may have told Dynamo to suppress errors, so each is reported here."""
        try:
            with self._compiling():
                return compile_(*args, **kwargs)
        except Exception as error:
            if not (_is_control_flow(error) or _is_overflow(error)):
                self._gap(f"it failed with {summary_of(error):.300}")
            raise

    def _break_graph(self, initialise: Any, error: Exception, *args: Any, **kwargs: Any) -> None:
        initialise(error, *args, **kwargs)
        stack = getattr(error, "real_stack", None) or ()
        own = [entry for entry in stack if sites.is_own(entry.filename) and entry.name != "watching"]
        if own or NO_GPU.search(str(error)) or sites.names_own(str(error)):
            self._gap(f"Dynamo cannot trace the virtual GPU here: {str(error).strip().splitlines()[0]:.200}")

    def watch_inductor(self, module: Any) -> None:
        """A script's own calls reach Inductor without a frame."""
        if hasattr(module, "compile_fx"):
            self._patches.wrap(module, "compile_fx", self._compile_graph)
        if hasattr(module, "_compile_fx_inner"):
            self._patches.wrap(module, "_compile_fx_inner", self._lower)

    def watch_graph_trees(self, module: Any) -> None:
        """They need CUDA's allocator. The `cudagraphs` backend launches the same kernels without them."""
        self._patches.set(module, "cudagraphify_impl", lambda model, *_, **__: functools.partial(model))

    def allow_fake_cuda(self) -> None:
        """A library may trace with fake CUDA tensors itself, without Dynamo."""
        self._obstacle  # noqa: B018  it installs the hooks

    def watch_export(self, module: Any) -> None:
        for name in (name for name in ("_export", "_export_for_training") if hasattr(module, name)):
            self._patches.wrap(module, name, self._lower)

    def _compile_graph(self, compile_: Any, graph: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        obstacle = self._obstacle or (None if marks.thread.compiling else "Inductor is called without torch.compile")
        if obstacle:
            self._gap(obstacle)
        if obstacle or not uses_gpu(graph):  # Inductor's code for the CPU would escape the marks
            return graph.forward
        try:
            with self._entered():
                return compile_(graph, inputs, *args, **kwargs)
        except Exception as error:
            if isinstance(error, torch._dynamo.exc.exceptions_allowed_to_be_fallback):  # the graph then runs eagerly
                self._gap(f"it gave up a graph over {summary_of(error):.300}")
            if _is_control_flow(error) or _is_overflow(error):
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
            self._obstacle  # noqa: B018  it installs the hooks
            yield
        finally:
            marks.thread.compiling = before

    def _gap(self, reason: str) -> None:
        message = f"the kernels of torch.compile were not seen, since {reason}"
        self._context.gap("torch-compile", message, self._context.sites.here(), _ADVICE)


def _is_control_flow(error: Exception) -> bool:
    inner = getattr(error, "inner_exception", error)
    names = {kind.__name__ for kind in type(inner).__mro__}
    return bool(names.intersection(_RESTARTS)) or isinstance(inner, torch._dynamo.exc.exceptions_allowed_to_be_fallback)


def _is_overflow(error: Exception) -> bool:
    """A script that catches this error is given it."""
    return "out of resource: " in str(error)
