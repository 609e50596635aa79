"""Lets the DSL trace and compile as it would, and keeps what it has compiled from running."""

import copy
import functools
import inspect
import os
import re
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from shmemdoctor.languages.common import assigned
from shmemdoctor.languages.cute import internals, modules
from shmemdoctor.languages.cute.compilation import BuiltKernel, TracedKernel, UnbuiltKernel, run_passes, traced
from shmemdoctor.languages.cute.launch import CuteLaunch, RefusedLaunch, import_tensor
from shmemdoctor.languages.cute.swapping import Traced
from shmemdoctor.languages.interface import CaptureOptions, LaunchSink
from shmemdoctor.model import Footprint, Problem
from shmemdoctor.system.monkeypatches import Monkeypatches

# A library's kernel or autotune winner from an earlier run would hide launches.
_NO_LIBRARY_CACHES = {
    "FLASH_ATTENTION_CUTE_DSL_CACHE_ENABLED": "0",
    "QUACK_CACHE_ENABLED": "0",
    "QUACK_FORCE_CACHE_UPDATE": "1",
}
_ARTIFACTS = ("__ptx__", "__cubin__", "__sass__", "__mlir__", "artifacts", "ir_module")
_LAUNCH_NOTHING = (*_ARTIFACTS, "execution_args", "function_name", "generate_execution_args", "kernel_info")
_NO_DRIVER = re.compile(r"cudaError(InsufficientDriver|NoDevice)")
_OTHER_VERSION = f"check it with nvidia-cutlass-dsl {' or '.join(internals.KNOWN_TO_WORK)}, which are known to work"


def _answer_hardware(patches: Monkeypatches, options: CaptureOptions, module: Any) -> None:
    """Whatever else `HardwareInfo` asks the driver is answered by the virtual GPU, or leaves a gap."""

    def without_context(original: Any, *arguments: Any, **keywords: Any) -> None:
        with Monkeypatches() as brief:
            brief.set(module.driver, "cuCtxGetCurrent", lambda: (module.driver.CUresult(0), None))
            original(*arguments, **keywords)

    def clusters(original: Any, info: Any, cluster_size: int, *arguments: Any, **keywords: Any) -> Any:
        if options.device.capability < (9, 0) or not 0 < cluster_size <= 32:
            return original(info, cluster_size, *arguments, **keywords)
        # A real GPU may hold a few less. The number sizes the grid of a persistent kernel.
        return max(1, options.device.multiprocessors // cluster_size)

    if hasattr(module, "driver") and hasattr(getattr(module, "HardwareInfo", None), "get_max_active_clusters"):
        patches.wrap(module.HardwareInfo, "__init__", without_context)
        patches.wrap(module.HardwareInfo, "get_max_active_clusters", clusters)


def _by_name(arguments: Sequence[Any], keywords: dict[str, Any]) -> dict[str, Any]:
    return {f"argument {number}": value for number, value in enumerate(arguments, 1)} | keywords


class CompiledFunction:
    """Stands in for a compiled `@cute.jit` function. Its calls report its launches, and run nothing."""

    def __init__(
        self,
        real: Any,
        launches: Sequence[CuteLaunch],
        sink: LaunchSink,
        on_escape: Callable[[str], None],
        arguments: Mapping[str, Any] | None,
    ) -> None:
        """`real` is None if it did not compile. `arguments` are those of a direct call of the function."""
        self._real, self._launches, self._sink = real, launches, sink
        self._on_escape, self._arguments = on_escape, arguments

    def __call__(self, *arguments: Any, **keywords: Any) -> int:
        return self._launch(_by_name(arguments, keywords))

    def run_compiled_program(self, _packed: Any) -> int:
        return self._launch(self._arguments)

    def to(self, device: Any = None) -> "CompiledFunction":
        return self

    def seal_specialization(self, specialization: Any) -> None:
        if self._real is not None:
            self._real.seal_specialization(specialization)

    def __getattr__(self, name: str) -> Any:
        value = getattr(vars(self).get("_real"), name)
        if name not in _LAUNCH_NOTHING and vars(self).get("_real") is not None:
            self._on_escape(name)
        return value

    def _launch(self, arguments: Mapping[str, Any] | None) -> int:
        for launch in map(copy.copy, self._launches):
            launch.arguments = arguments
            self._sink.launched(launch)
        return 0  # cudaSuccess


@dataclass
class _JitCall:
    """Holds what is known of one call of a `@cute.jit` function, or of `cute.compile` for it."""

    name: str
    arguments: dict[str, Any] | None
    """This is None if it is only compiled."""
    kernels: list[TracedKernel] = field(default_factory=list)
    is_compiled: bool = False
    is_reported: bool = False
    """Says whether its launches have reached the sink, which raises the error that a script expects."""


class _Compiled(NamedTuple):
    function: Any
    module: modules.LoweredModule | None
    error: Exception | None = None


class _TraceState(threading.local):
    trace: _JitCall | None = None


class CuteCapture:
    def __init__(self, options: CaptureOptions, sink: LaunchSink) -> None:
        self._options, self._sink, self._thread = options, sink, _TraceState()
        self._results: dict[str, _Compiled] = {}

    def install(self, patches: Monkeypatches) -> None:
        hook = internals.moved_hook()  # before any is wrapped, which hides its parameters
        if not self._options.host:
            os.environ.update(_NO_LIBRARY_CACHES)  # the libraries import the DSL before they read these
            if not self._options.device.is_amd:
                answer = functools.partial(_answer_hardware, patches, self._options)
                patches.when_imported("cutlass.utils.hardware_info", answer)
            if internals.has(internals.TENSOR_HOOK):
                patches.wrap(internals.find(internals.TENSOR), "__init__", import_tensor)
        if hook:
            message = f"the kernels of CuTe DSL {internals.version()} were not checked, since its {hook} has changed"
            self._leave_gap_on_use(patches, message, _OTHER_VERSION)
            return
        patches.wrap(internals.find(internals.PREBUILT), "__init__", self._load_prebuilt)
        if self._options.host:
            message = "the script uses CuTe DSL, whose kernels run as they are under --execute, and were not checked"
            self._leave_gap_on_use(patches, message, "leave out --execute, or pass --no-execute")
            return
        patches.wrap(internals.find(internals.LAUNCHER), "launch", self._trace_launch)
        patches.wrap(internals.find(internals.DSL), "generate_mlir", self._trace_function)

    def _gap(self, message: str, advice: str, site: str | None = None) -> None:
        self._sink.gap("cuda-extension", message, site or internals.users_line(self._options.sites), advice)

    def _leave_gap_on_use(self, patches: Monkeypatches, message: str, advice: str) -> None:
        first_site = functools.cache(lambda: internals.users_line(self._options.sites))

        def used(original: Any, *arguments: Any, **keywords: Any) -> Any:
            if self._options.host:
                self._gap(message, advice)
                return original(*arguments, **keywords)
            self._gap(message, advice, first_site())  # every line of a library that it traces comes here
            result = None
            try:
                result = original(*arguments, **keywords)
            except Exception as error:  # the lack of a driver would end the script, and hide its other kernels
                if not _NO_DRIVER.search(str(error)):
                    raise
            is_function = keywords.get("compile_only")
            return CompiledFunction(result, (), self._sink, lambda _: None, None) if is_function else result

        if internals.find(f"{internals.DSL}._func"):
            patches.wrap(internals.find(internals.DSL), "_func", used)
        else:
            self._gap(message, advice)

    def _load_prebuilt(self, original: Any, *arguments: Any, **keywords: Any) -> Any:
        message = "the script loads CuTe DSL kernels that were compiled earlier, which were not checked"
        self._gap(message, "have it compile them for this check: switch off the library's cache of kernels")
        return original(*arguments, **keywords)

    def _trace_launch(self, original: Any, launcher: Any, *arguments: Any, **keywords: Any) -> Any:
        configs = []

        def note(complete: Any, config: Any) -> None:
            complete(config)
            configs.append(config)

        with Monkeypatches() as patches:
            patches.wrap(launcher.dsl.LaunchConfig, "__post_init__", note)
            result = original(launcher, *arguments, **keywords)
        if trace := self._thread.trace:
            with self._sink.blame():
                trace.kernels.append(traced(launcher, configs[0], self._options.sites))
        return result

    def _trace_function(self, original: Any, dsl: Any, *arguments: Any, **keywords: Any) -> Any:
        given = inspect.signature(original).bind(dsl, *arguments, **keywords).arguments
        values = _by_name(given["args"], given["kwonlyargs"])
        trace = _JitCall(internals.name_of(given["funcBody"]), None if given["compile_only"] else values)
        with assigned(self._thread, trace=trace), Monkeypatches() as patches:
            # On the instance, this comes before the overrides of every subclass.
            patches.wrap(dsl, "compile_and_cache", functools.partial(self._compile, dsl, trace))
            try:
                result = original(dsl, *arguments, **keywords)
            except Exception as error:  # the script may catch it, and a real GPU may not have led to it
                if not trace.is_reported:
                    message = f"the kernels of {trace.name} were not checked, since CuTe DSL raised"
                    self._gap(f"{message} {modules.summary_of(error)}", "mend that error, or leave the call out")
                raise
        if trace.kernels and not trace.is_compiled:
            message = f"CuTe DSL did not compile {trace.name} in the usual way, so its kernels were not checked"
            self._gap(message, "call it or use cute.compile, without CUTE_DSL_DRYRUN")
        return result

    def _compile(self, dsl: Any, trace: _JitCall, original: Any, *arguments: Any, **keywords: Any) -> Any:
        if not (dsl.num_kernels or trace.kernels):
            return original(*arguments, **keywords)  # it is all host code, which can run
        trace.is_compiled = True
        call = inspect.signature(original).bind(*arguments, **keywords)
        with self._sink.blame():
            as_traced = Traced.of(dsl, call.arguments)
        result = self._result_of(dsl, original, call)
        with self._sink.blame():
            launches = self._launches(dsl, trace, result)
        for launch in launches:
            launch.traced = as_traced
        trace.is_reported = True
        for launch in sorted(launches, key=lambda one: not isinstance(one, RefusedLaunch)):
            if isinstance(launch, RefusedLaunch):
                self._sink.loaded(launch)
            elif trace.arguments is None:
                self._sink.launched(launch, warmup=True)

        def on_escape(attribute: str) -> None:
            message = f"the script uses {attribute} of the compiled {trace.name}, so launches of it may be missed"
            self._gap(message, "call the compiled function itself for this check")

        return CompiledFunction(result.function, launches, self._sink, on_escape, trace.arguments)

    def _result_of(self, dsl: Any, compile_: Any, call: inspect.BoundArguments) -> _Compiled:
        digest = call.arguments["module_hash"]
        if digest in self._results:
            return self._results[digest]
        # A function from the DSL's own caches would be called without coming here. Only running needs the engine.
        call.arguments.update(no_cache=True, no_jit_engine=True)
        try:
            with Monkeypatches() as patches:
                patches.wrap(dsl.compiler_provider, "compile", functools.partial(run_passes, self._sink, dsl))
                function = compile_(*call.args, **call.kwargs)
        except Exception as error:
            if not modules.overflows_in(error):
                raise
            result = _Compiled(None, None, error)
        else:
            with self._sink.blame():
                result = _Compiled(function, modules.read_module(str(function.ir_module)))
        if digest:
            self._results[digest] = result
        return result

    def _launches(self, dsl: Any, trace: _JitCall, result: _Compiled) -> list[CuteLaunch]:
        if reason := self._wrong_target(dsl):
            return [self._unmeasured(kernel, *reason) for kernel in trace.kernels]
        overflows = modules.overflows_in(result.error) if result.error else {}
        compiled = result.module.dynamic if result.module else overflows
        if dsl.num_kernels != len(trace.kernels) or not compiled.keys() <= {one.symbol for one in trace.kernels}:
            self._gap(f"{trace.name} launches CuTe DSL kernels in a way that was not followed", _OTHER_VERSION)
        if result.module:
            return [self._built(kernel, result.module) for kernel in trace.kernels]
        assert result.error is not None
        reason = f"another kernel of {trace.name} does not compile", "mend that one first"
        return [
            self._refused(kernel, overflows[kernel.symbol], result.error)
            if kernel.symbol in overflows
            else self._unmeasured(kernel, *reason, is_gap=False)
            for kernel in trace.kernels
        ]

    def _wrong_target(self, dsl: Any) -> tuple[str, str] | None:
        device, target = self._options.device, internals.target_of(dsl)
        if device.is_amd:
            return "CuTe DSL compiles only for NVIDIA GPUs", f"give the script another path for {device.name}"
        is_of_family = getattr(dsl, "_runtime_can_run_compiled", None)  # since 4.6
        if target.rstrip("af") == device.arch or (is_of_family and is_of_family(device.arch, target)):
            return None
        return f"CuTe DSL compiles it for {target}, not {device.arch}", "leave out CUTE_DSL_ARCH and --gpu-arch"

    def _built(self, kernel: TracedKernel, module: modules.LoweredModule) -> CuteLaunch:
        if kernel.symbol not in module.dynamic:
            return self._unmeasured(kernel, "its launch was not found in what CuTe DSL compiled", _OTHER_VERSION)
        dynamic = module.dynamic[kernel.symbol]
        if dynamic is None:
            advice = "make the smem= of its launch a cutlass.Constexpr, or leave it out"
            return self._unmeasured(kernel, "its shared memory is only known at run time", advice)
        if kernel.symbol in module.undersized:
            reason = f"it allocates more than the {dynamic} B that its launch asks for"
            return self._unmeasured(kernel, reason, "leave out smem=, so that the DSL works it out")
        built = BuiltKernel(
            kernel.symbol, module.binary, dynamic, kernel.threads, kernel.shared_mode, self._options.device
        )
        return CuteLaunch(kernel, built, self._options, self._sink)

    def _refused(self, kernel: TracedKernel, overflow: modules.CompilerRefusal, error: Exception) -> CuteLaunch:
        # The compiler's limit can be below the GPU's, as it is for static shared memory.
        problem = None if overflow.size > self._options.device.shared_memory else Problem("error", overflow.message)
        footprint = Footprint(overflow.size, threads=kernel.threads, measured="allocation", problem=problem)
        launch = RefusedLaunch(kernel, UnbuiltKernel(kernel.symbol, kernel.site, footprint), self._options, self._sink)
        launch.error, launch.message = error, overflow.message
        return launch

    def _unmeasured(self, kernel: TracedKernel, reason: str, advice: str, *, is_gap: bool = True) -> CuteLaunch:
        if is_gap:
            self._gap(f"the CuTe DSL kernel {kernel.name} was not checked, since {reason}", advice, kernel.site)
        unbuilt = UnbuiltKernel(kernel.symbol, kernel.site, Footprint(problem=Problem("fault", reason)))
        return CuteLaunch(kernel, unbuilt, self._options, self._sink)
