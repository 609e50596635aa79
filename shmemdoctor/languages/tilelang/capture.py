"""Puts a stand-in where TileLang would compile, so that each call of a kernel is a launch that can be measured."""

import importlib.util
import inspect
from dataclasses import replace
from typing import Any

from shmemdoctor.hooks.monkeypatches import Monkeypatches
from shmemdoctor.languages.interface import CaptureOptions, LaunchSink
from shmemdoctor.languages.tilelang import factories, internals, parameters
from shmemdoctor.languages.tilelang.compilation import TileLangCompilation
from shmemdoctor.languages.tilelang.launch import NO_CONFIG, TileLangLaunch, Variant
from shmemdoctor.model import Setting


class StandIn:
    """Takes the place of a kernel's adapter, which would hold its binary."""

    def __init__(self, kernel: Any, outputs: Any, options: CaptureOptions, sink: LaunchSink) -> None:
        self._kernel, self._options, self._sink = kernel, options, sink
        self.prim_func, self.func = kernel.prim_func, self.__call__
        self.params = importlib.import_module("tilelang.engine.lower").extrac_params(kernel.prim_func)
        listed = [outputs] if isinstance(outputs, int) else outputs or []
        self.result_idx = [int(index) % len(self.params) for index in listed]
        self.compilation = TileLangCompilation(kernel.prim_func, kernel.target, dict(kernel.pass_configs or {}))
        self.rivals: list[Variant] = []
        """An autotuner has chosen it from among these."""

    def __call__(self, *given: Any, **_: Any) -> Any:
        named = parameters.with_outputs(self.prim_func, self.result_idx, given)
        self._sink.launched(self.launch(named))
        results = [list(named.values())[index] for index in self.result_idx]
        return results[0] if len(results) == 1 else results

    def launch(self, arguments: dict[str, Any] | None = None) -> TileLangLaunch:
        variants = self.rivals or [Variant(self.compilation, factories.call_of(self._kernel), {})]
        return TileLangLaunch(variants, self._options, arguments)

    def announce(self) -> None:
        """Tells of the kernel with no tensors, as a fork must."""
        self._sink.launched(self.launch(), warmup=True)

    def get_kernel_source(self, *_: Any, **__: Any) -> str:
        return "// No code is generated on a virtual GPU.\n"

    get_host_source = get_kernel_source


class Capture:
    def __init__(self, patches: Monkeypatches, options: CaptureOptions, sink: LaunchSink) -> None:
        self._patches, self._options, self._sink = patches, options, sink
        self._is_measuring = False

    def watch(self, jit: Any) -> None:
        """Any use of TileLang leaves a gap, unless it is measured."""
        entries = [
            (getattr(jit, kind, None), name) for kind, name in (("JITImpl", "__call__"), ("JITKernel", "__init__"))
        ]
        for kind, name in entries:
            if kind:
                self._patches.wrap(kind, name, self._used)
            else:
                self._unmeasured()

    def install(self, tilelang: Any) -> None:
        if importlib.util.find_spec("tilelang.jit") is None:
            self._unmeasured()
        elif internals.has_hooks() and not (self._options.host or self._options.device.is_amd):
            patches, self._is_measuring = self._patches, True
            factories.follow()
            patches.set(type(tilelang.env), "is_cache_enabled", lambda _: False)  # a stored kernel passes no hook
            patches.set(tilelang.contrib.nvcc, "find_cuda_path", lambda: self._options.folder)  # or no GPU is assumed
            patches.wrap(tilelang.JITKernel, "_compile_and_create_adapter", self._stand_in)
            patches.wrap(tilelang.autotuner.AutoTuner, "run", self._tune)

    def _used(self, original: Any, /, *arguments: Any, **keywords: Any) -> Any:
        if not self._is_measuring:
            self._unmeasured()
        return original(*arguments, **keywords)

    def _unmeasured(self) -> None:
        if self._options.host:
            self._gap("TileLang's kernels run here without being measured", "leave out --execute to measure them")
        elif self._options.device.is_amd:
            self._gap("TileLang's kernels are not measured for AMD GPUs", "switch TileLang off for this check")
        else:
            message = f"the kernels of TileLang {internals.version()} cannot be seen, since its insides have moved"
            self._gap(message, f"TileLang {internals.KNOWN_VERSIONS} are known to work")

    def _gap(self, message: str, advice: str) -> None:
        self._sink.gap("cuda-extension", message, self._options.sites.here(), advice)

    def _stand_in(self, original: Any, kernel: Any, function: Any, outputs: Any) -> Any:
        if kernel.target.kind.name != "cuda":
            if "gpu" in kernel.target.keys:
                self._gap(f"TileLang compiles for {kernel.target.kind.name} here", 'give it the target "auto"')
            return original(kernel, function, outputs)
        with self._sink.blame():
            if str(kernel.target.attrs.get("arch", "sm_50")) == "sm_50":  # which TVM assumes when it finds no GPU
                kernel.target = internals.target_for(self._options.device.capability)
            return StandIn(kernel, outputs, self._options, self._sink)

    def _tune(self, _: Any, tuner: Any, /, *__: Any, **___: Any) -> Any:
        """Nothing is timed: all configs are one launch, and the script goes on with the first that compiles."""
        make = tuner.jit_compile or (lambda **config: tuner.compile_args.compile_program(tuner.fn(**config)))
        configs, made = configs_of(tuner), []
        for config in configs:
            try:
                made.append((config, make(**config)))
            except Exception:  # the autotuner skips it too
                continue
        config, kernel = (made or [({}, None)])[0]
        if configs and kernel is None:
            raise RuntimeError(NO_CONFIG)
        kernel = kernel or make()
        if made and isinstance(kernel.adapter, StandIn):
            kernel.adapter.rivals = [_variant(*pair) for pair in made]
            self._sink.loaded(kernel.adapter.launch())  # tuning alone launches every config
        result = importlib.import_module("tilelang.autotuner.param").AutotuneResult
        return result(latency=1.0, config=config or None, libcode="", func=kernel.prim_func, kernel=kernel)


def configs_of(tuner: Any) -> list[dict[str, Any]]:
    """Returns none where the caller has given a tuned argument, since the autotuner then stands aside."""
    arguments, keywords = tuner._kernel_parameters or ((), ())
    configs = tuner.configs
    if callable(configs):
        is_older = not hasattr(tuner, "jit_elaborate")  # 0.1.8 passes both as they are
        configs = configs(arguments, keywords) if is_older else configs(*arguments, **dict(keywords))
    configs = list(configs)
    given = {*dict(keywords), *list(inspect.signature(tuner.fn).parameters)[: len(arguments)]}
    if given & {name for config in configs[:1] for name in config}:
        return []
    reserved = getattr(inspect.getmodule(tuner), "_PASS_CONFIGS_KEY", "pass_configs")
    return [{reserved if name == "pass_configs" else name: value for name, value in one.items()} for one in configs]


def _variant(config: dict[str, Any], kernel: Any) -> Variant:
    plain: Setting = {name: value for name, value in config.items() if type(value) in (int, float, bool, str)}
    return Variant(replace(kernel.adapter.compilation, is_tuned=True), factories.call_of(kernel), plain)
