"""Reports the kernels that Inductor loads and launches, which it does without Triton's launcher or autotuner."""

import contextlib
import functools
import os
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch

from shmemdoctor.analysis.verdicts import excess, fits
from shmemdoctor.healing import grids, inductor_hooks, static_launcher
from shmemdoctor.languages.inductor import generation, internals, loading
from shmemdoctor.languages.inductor.generation import GENERATION, Graph, Provenance, operators_of
from shmemdoctor.languages.inductor.launch import GeneratedLaunch, launch_of, retry_text
from shmemdoctor.languages.inductor.loading import GeneratedCompilation, code_of
from shmemdoctor.languages.interface import CaptureOptions, LaunchSink
from shmemdoctor.languages.triton import compiler_shims
from shmemdoctor.languages.triton.loader import HEALER, TritonLoader
from shmemdoctor.model import Excess
from shmemdoctor.model.dtypes import BF16
from shmemdoctor.model.launch import COMPILED
from shmemdoctor.source import sites
from shmemdoctor.system.monkeypatches import Monkeypatches

# With these, every kernel is generated anew, in this process, and nothing of the user's is read or written.
_IN_SIGHT = {
    "compile_threads": 1,
    "fx_graph_cache": False,
    "fx_graph_remote_cache": False,
    "autotune_local_cache": False,
    "autotune_remote_cache": False,
    "bundled_autotune_remote_cache": False,
    "force_disable_caches": False,
    "autotune_in_subproc": False,
    "cpp_wrapper": False,
    **loading.OWN_LAUNCHER,
}
_NEEDS_HARDWARE = dict.fromkeys(
    ("benchmark_fusion", "coordinate_descent_tuning", "triton.autotune_at_compile_time", "cpp.vec_isa_ok"), False
)


class _TimedDecisions:
    """Answers, on the virtual GPU, what Inductor decides by timing, so that no other answer could hide a failure.

    Coordinate descent needs no answer: it starts from a config that loads, and skips every other that raises an error.
    """

    def __init__(
        self, load: Callable[[Any], object], loads: Callable[[Any], bool], options: CaptureOptions, sink: LaunchSink
    ) -> None:
        """Given an autotuner, `load` reports its kernel, and `loads` only tells whether it fits."""
        self._load, self._loads, self._options, self._sink = load, loads, options, sink
        self._rivals: weakref.WeakKeyDictionary[Any, list[Any]] = weakref.WeakKeyDictionary()

    def install(self, patches: Monkeypatches) -> None:
        patches.wrap(torch._inductor.scheduler.Scheduler, "speedup_by_combo_kernel", self._combine)
        patches.wrap(torch._inductor.codegen.simd.SIMDScheduling, "codegen_template", self._fuse)

    def check_options(self, given: dict[str, Any]) -> None:
        if given.get("benchmark_fusion", internals.setting("benchmark_fusion")):
            self._gap("with benchmark_fusion, timing decides which kernels Inductor generates", "switch that off")

    def check_kernel(self, autotuner: Any) -> None:
        if any(group["configs"][1:] for group in autotuner.inductor_meta.get("combo_tuning_groups") or ()):
            message = "Inductor tunes the blocks of a combo kernel one by one, and does not skip those that overflow"
            self._gap(message, "switch combo_kernel_per_subkernel_blocks off")

    def note_rivals(self, stand_in: Any, templates: list[Any]) -> None:
        """Whichever of these wins, Inductor fuses the same operators into it, and does not time the result."""
        self._rivals[stand_in.make_kernel_render] = [one for one in templates if one is not stand_in]

    def _combine(self, is_faster: Any, scheduler: Any, nodes: list[Any]) -> Any:
        """Timing keeps either the combo kernel or its parts, so both are measured."""
        if not torch._inductor.config.benchmark_combo_kernel:
            return is_faster(scheduler, nodes)
        for node in nodes:
            if node.get_device().type == "cuda":
                self._load(_autotuner_in(scheduler.generate_kernel_code_from_nodes(node.get_nodes(), True)))
        return True

    def _fuse(self, generate: Any, scheduling: Any, template: Any, after: Any, before: Any, **keywords: Any) -> Any:
        buffer = template.node
        own = buffer.make_kernel_render
        fused_code = functools.partial(generate, scheduling, template, after, before, only_gen_src_code=True)
        rivals = self._rivals.pop(own, []) if own and (after or before) else []
        with self._sink.blame():
            for rival in rivals:
                buffer.make_kernel_render = rival.make_kernel_render
                if not self._loads(_autotuner_in(fused_code())) and self._loads(_autotuner_of(rival)):
                    message = f"max-autotune may choose {rival.name}, which overflows once operators are fused into it"
                    self._gap(message, f"switch {'epilogue' if after else 'prologue'}_fusion off")
                    break
            buffer.make_kernel_render = own
        return generate(scheduling, template, after, before, **keywords)

    def _gap(self, message: str, advice: str) -> None:
        graph = generation.thread.graph
        site = graph.site if graph else self._options.sites.here()
        self._sink.gap("decided-by-timing", message, site, f"{advice}, or check it on the GPU with --execute")


def _fuses_untimed(arguments: tuple[Any, ...], keywords: dict[str, Any]) -> bool:
    """Tells whether max-autotune fuses into its winner with no trial, given the arguments that follow its choices."""
    given = dict(zip(("input_nodes", "layout", "input_gen_fns"), arguments, strict=False), **keywords)
    config = torch._inductor.config
    is_deferred = given.get("return_multi_template") and (config.max_autotune or config.max_autotune_gemm)
    return not is_deferred or given.get("input_gen_fns") is not None


def _autotuner_of(choice: Any) -> Any:
    request = choice.bmreq
    module = torch._inductor.codecache.PyCodeCache.load_by_key_path(request.module_cache_key, request.module_path)
    return getattr(module, request.kernel_name)


def _autotuner_in(code: str) -> Any:
    """Loads the code of a kernel that has no name yet."""
    named = code.replace(str(torch._inductor.utils.Placeholder.KERNEL_NAME), "triton_")
    return torch._inductor.codecache.PyCodeCache.load(named).triton_


class InductorCapture:
    def __init__(self, options: CaptureOptions, sink: LaunchSink) -> None:
        self._options, self._sink, self._is_virtual = options, sink, options.host is None
        self._launches: weakref.WeakKeyDictionary[Any, GeneratedLaunch] = weakref.WeakKeyDictionary()
        self._have_run: weakref.WeakSet[Any] = weakref.WeakSet()
        self._decisions = _TimedDecisions(self._load, self._loads, options, sink)

    def install(self, patches: Monkeypatches) -> None:
        inductor = torch._inductor
        autotuner = inductor.runtime.triton_heuristics.CachingAutotuner
        for name in ("compile_fx", "_compile_fx_inner"):
            patches.wrap(inductor.compile_fx, name, self._compile)
        patches.wrap(autotuner, "precompile", self._precompile)
        patches.wrap(inductor.select_algorithm.AlgorithmSelectorCache, "__call__", self._select)
        patches.set(inductor.runtime.triton_helpers, "set_driver_to_gpu", lambda: None)
        patches.set(GENERATION, "guard", self._sink.blame)
        internals.names_in_run()  # they are read before it is replaced
        patches.wrap(autotuner, "run", self._run if self._is_virtual else self._run_on_gpu)
        if self._is_virtual:
            # It would read all of torch, for no cache.
            with contextlib.suppress(AttributeError, AssertionError, RuntimeError):
                inductor.codecache.torch_key.set(internals.VERSION.encode())
            self._decisions.install(patches)
        else:
            patches.enter_context(compiler_shims.intercept(self._build))
            HEALER.policy.named.add(COMPILED)
            inductor_hooks.hook_launchers(patches, HEALER)

    def _compile(self, compile_: Any, *arguments: Any, **keywords: Any) -> Any:
        forced = internals.known(_IN_SIGHT | (_NEEDS_HARDWARE if self._is_virtual else {}))
        given = keywords.get("config_patches") or {}
        if self._is_virtual:
            self._decisions.check_options(given)
        if given:
            GENERATION.places.note_options(given)
            keywords["config_patches"] = {**given, **forced}
        folder = {"TORCHINDUCTOR_CACHE_DIR": os.path.join(self._options.folder, "inductor")}
        with torch._inductor.config.patch(forced), _with_variables(folder), self._skipping_bf16():
            return compile_(*arguments, **keywords)

    @contextlib.contextmanager
    def _skipping_bf16(self) -> Iterator[None]:
        """Inductor leaves bf16 uncompiled before Ampere. Only with its cache off, as here, is that an error."""
        try:
            yield
        except Exception as error:
            skip = getattr(error, "inner_exception", error)
            if not (isinstance(skip, torch._dynamo.exc.SkipFrame) and "BF16" in str(skip)):
                raise
            message = f"torch.compile leaves this code uncompiled, because {BF16.reason}"
            self._sink.warn("missing-dtype", message, self._options.sites.here(), BF16.advice)
            raise skip from None

    def _precompile(self, precompile: Any, autotuner: Any, *arguments: Any, **keywords: Any) -> None:
        is_on_trial = not self._is_virtual and inductor_hooks.is_timing()
        if not (loading.thread.is_loading or is_on_trial or autotuner in self._launches):
            self._load(autotuner)
        if loading.thread.is_loading or not self._is_virtual:
            precompile(autotuner, *arguments, **keywords)

    def _load(self, autotuner: Any) -> GeneratedLaunch:
        with self._sink.blame():
            origin = self._origin_of(autotuner)
            loaded = self._loaded(autotuner, self._overflow)
            launch = self._launches[autotuner] = launch_of([loaded], autotuner.inductor_meta, origin, self._options)
        if self._is_virtual:
            self._decisions.check_kernel(autotuner)
        if self._is_virtual and origin.graph.is_ahead:
            return launch
        if loaded.abandoned and not self._overflow(launch.configs[0]):
            message = f"{launch.name} overflows at first: {retry_text(loaded)}, and then it fits"
            self._sink.warn(
                "retried", message, origin.graph.site, "it may be slow, and fails with a torch that does not retry"
            )
        examined = self._sink.generated(launch)
        if examined and examined.verdict == "fails" and examined.resource and not examined.heal:
            raise launch.overflow_error(Excess(examined.resource, examined.required or 0, examined.available or 0))
        return launch

    def _run(self, _: Any, autotuner: Any, /, *arguments: Any, **keywords: Any) -> None:
        launch = self._launches.get(autotuner) or self._load(autotuner)
        if not launch.is_backward:  # a real backward has its own thread
            internals.leave_allocator(is_first_run=autotuner not in self._have_run)
        self._have_run.add(autotuner)
        self._sink.launched(self._called(launch, arguments, keywords))

    def _run_on_gpu(self, run: Any, autotuner: Any, /, *arguments: Any, **keywords: Any) -> Any:
        """Inductor makes its own launches, but for one whose grid the healer would fold with nobody the wiser."""
        may_be_long = static_launcher.may_be_long(autotuner.inductor_meta) and not inductor_hooks.is_timing()
        launch = self._launches.get(autotuner) if may_be_long else None
        called = launch and self._called(launch, arguments, keywords)
        if called and any(grids.long_axis(one.grid) for one in called.intercepted.configs):
            return self._sink.launched(called)
        return run(autotuner, *arguments, **keywords)

    def _called(self, launch: GeneratedLaunch, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> GeneratedLaunch:
        with self._sink.blame():
            own = {name: value for name, value in keywords.items() if name not in ("stream", "benchmark_run")}
            return launch.called(arguments, own)

    def _select(self, select: Any, cache: Any, name: str, choices: list[Any], *arguments: Any, **keywords: Any) -> Any:
        is_timed = len(choices) > 1 and not internals.setting("deterministic")
        if is_timed and generation.thread.graph:
            is_fused_untimed = self._is_virtual and _fuses_untimed(arguments, keywords)
            with self._sink.blame():
                stand_in = self._report_candidates(name, choices, generation.thread.graph, is_fused_untimed)
            choices = [stand_in] if self._is_virtual else choices
        return select(cache, name, choices, *arguments, **keywords)

    def _report_candidates(self, name: str, choices: list[Any], graph: Graph, is_fused_untimed: bool) -> Any:
        """Returns a choice that could win, or else the one that comes nearest to fitting."""
        kind = torch._inductor.select_algorithm.TritonTemplateCaller
        templates = [one for one in choices if isinstance(one, kind)]
        others = [one for one in choices if not isinstance(one, kind)]
        fallback = min(others, key=lambda one: "Extern" not in type(one).__name__, default=None)
        winner = None if is_fused_untimed else fallback
        parts, needs = [], []
        for choice in templates:
            autotuner = _autotuner_of(choice)
            parts.append(self._loaded(autotuner, (lambda _: None) if winner else self._overflow, is_candidate=True))
            if winner is None:
                needs.append(self._sink.footprint(parts[-1].kernels[0].compilation, "allocation"))
                winner = choice if fits(needs[-1], self._options.device) else None
        if call := generation.thread.call:
            call.candidates = len(choices)
        if winner and is_fused_untimed:  # only a template shows what is fused
            self._decisions.note_rivals(winner, templates)
        winner = winner or fallback
        if winner is None:
            return min(zip(templates, needs, strict=True), key=lambda pair: pair[1].shared or float("inf"))[0]
        if parts:
            nodes = list(filter(None, [internals.graph().current_node]))
            lines = (call.line,) if call else GENERATION.places.lines_of(nodes)
            origin = Provenance(graph, operators_of(nodes) or (name,), lines, True, call)
            self._sink.generated(launch_of(parts, {}, origin, self._options), is_optional=bool(others))
        return winner

    def _origin_of(self, autotuner: Any) -> Provenance:
        graph = generation.thread.graph or Graph(self._options.sites.here(), None, "", is_backward=False)
        return graph.kernels.get(autotuner.inductor_meta.get("kernel_name")) or Provenance(graph)

    def _loaded(self, autotuner: Any, overflow: loading.Overflow, *, is_candidate: bool = False) -> loading.Loaded:
        return loading.load(autotuner, self._options.device, self._options.run_id, overflow, is_candidate=is_candidate)

    def _overflow(self, compilation: GeneratedCompilation) -> Excess | None:
        return excess(self._sink.footprint(compilation, "allocation"), self._options.device)

    def _loads(self, autotuner: Any) -> bool:
        kernels = self._loaded(autotuner, self._overflow, is_candidate=True).kernels
        return any(fits(self._sink.footprint(one.compilation, "allocation"), self._options.device) for one in kernels)

    def _build(self, request: compiler_shims.Request) -> Any:
        """On a real GPU, Inductor gets real kernels, which are loaded from PTX if they are for another one."""
        if not any(frame.f_code.co_filename.endswith("triton_heuristics.py") for frame in sites.frames()):
            return None
        options = self._options
        return TritonLoader(options).build(
            GeneratedCompilation.of_code(request, code_of(request.function), options.device, options.run_id)
        )


@contextlib.contextmanager
def _with_variables(values: dict[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name, "") for name in values}
    os.environ.update(values)
    try:
        yield
    finally:
        os.environ.update({name: value for name, value in before.items() if value})
