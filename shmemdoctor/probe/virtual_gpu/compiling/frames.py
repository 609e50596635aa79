"""Stands where Dynamo is handed a frame. Whatever keeps it from compiling as on a real GPU becomes a gap."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from shmemdoctor.examination.context import Context
from shmemdoctor.hooks.monkeypatches import Monkeypatches
from shmemdoctor.probe.program.script import summary_of
from shmemdoctor.probe.virtual_gpu.apis.extensions import NO_GPU
from shmemdoctor.probe.virtual_gpu.compiling import fake_cuda, generated, tracing
from shmemdoctor.source import sites
from shmemdoctor.tensors import marks
from shmemdoctor.tensors.torch_hooks import lack_of, obstacle_to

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
        if obstacle := obstacle_to((*_HOOKS, *tracing.HOOKS)):
            return obstacle
        self._patches.wrap(torch._dynamo.convert_frame, "_compile", self._compile_frame)
        self._patches.wrap(torch._dynamo.exc.Unsupported, "__init__", self._break_graph)
        tracing.install(self._patches, self._entered)
        return None

    @functools.cached_property
    def _obstacle(self) -> str | None:
        """Without these, it traces the tensors as the CPU's, and its graphs run eagerly."""
        if obstacle := self._tracing_obstacle or lack_of((*fake_cuda.HOOKS, *generated.HOOKS)):
            return obstacle
        if obstacle := self._context.languages["inductor"].obstacle() or fake_cuda.install(self._patches):
            return obstacle
        generated.install(self._patches, self._context)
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
        if obstacle or not tracing.uses_gpu(graph):  # Inductor's code for the CPU would escape the marks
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
