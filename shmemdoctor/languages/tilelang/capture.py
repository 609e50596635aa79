"""Puts a stand-in where TileLang would compile, so that each call of a kernel is a launch that can be measured."""

import contextlib
import copy
import functools
import importlib.util
import inspect
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from shmemdoctor.healing.room import room_of
from shmemdoctor.languages.common import report_use_of_winner
from shmemdoctor.languages.interface import CaptureOptions, LaunchSink
from shmemdoctor.languages.tilelang import building, factories, internals
from shmemdoctor.languages.tilelang.building import Written
from shmemdoctor.languages.tilelang.calls import with_outputs
from shmemdoctor.languages.tilelang.compilation import TileLangCompilation
from shmemdoctor.languages.tilelang.launch import Invocation, TileLangLaunch, TileLangVariant
from shmemdoctor.system.monkeypatches import Monkeypatches


class UntimedWinner(dict[str, Any]):
    """Stands for the fastest config. It may be printed or saved, but taking a value out of it is reported."""

    def __init__(self, config: dict[str, Any], on_use: Callable[[], None]) -> None:
        super().__init__(config)
        self._on_use = on_use

    def __getitem__(self, name: str) -> Any:
        self._on_use()
        return super().__getitem__(name)

    def get(self, name: str, default: Any = None) -> Any:
        self._on_use()
        return super().get(name, default)

    def __iter__(self) -> Iterator[str]:
        return super().__iter__()  # with this defined, `**config` goes through __getitem__


def _configs_of(tuner: Any) -> list[dict[str, Any]]:
    """Returns an autotuner's configs, or none where the caller gives a tuned argument, since it then stands aside."""
    arguments, keywords = tuner._kernel_parameters or ((), ())
    configs = tuner.configs
    if callable(configs):
        is_older = not hasattr(tuner, "jit_elaborate")  # 0.1.8 passes both as they are
        configs = configs(arguments, keywords) if is_older else configs(*arguments, **dict(keywords))
    configs = list(configs)
    given = {*dict(keywords), *list(inspect.signature(tuner.fn).parameters)[: len(arguments)]}
    return [] if given & {name for config in configs[:1] for name in config} else configs


def _kernel_of(tuner: Any, config: dict[str, Any]) -> Any:
    """Builds the kernel of one config as the autotuner would."""
    reserved = getattr(inspect.getmodule(tuner), "_PASS_CONFIGS_KEY", "pass_configs")
    config = {reserved if name == "pass_configs" else name: value for name, value in config.items()}
    compile_ = tuner.jit_compile or getattr(tuner, "_default_compile", None)  # which 0.1.8 lacks
    kernel = compile_(**config) if compile_ else tuner.compile_args.compile_program(tuner.fn(**config))
    tuned = inspect.unwrap(getattr(tuner.fn, "orig_func", tuner.fn))
    call = factories.call_of(kernel)
    if call and call.code is not getattr(tuned, "__code__", None):
        factories.forget_call(kernel)  # a config cannot set the arguments of a factory that the tuned function calls
    return kernel


class AdapterStandIn:
    """Takes the place of a kernel's adapter, which would hold its binary."""

    def __init__(
        self, kernel: Any, outputs: Any, make_adapter: Callable[..., Any], options: CaptureOptions, sink: LaunchSink
    ) -> None:
        self._kernel, self._outputs, self._make_adapter = kernel, outputs, make_adapter
        self._options, self._sink = options, sink
        self._builders = functools.cache(self._real_function), functools.cache(self._healed_function)
        self.prim_func, self.func = kernel.prim_func, self.__call__
        self.params = importlib.import_module("tilelang.engine.lower").extrac_params(kernel.prim_func)
        listed = [outputs] if isinstance(outputs, int) else outputs or []
        self.result_idx = [int(index) % len(self.params) for index in listed]
        self.compilation = TileLangCompilation.of_kernel(kernel)
        self._rivals: list[TileLangVariant] = []
        """An autotuner has chosen it from among these."""

    def __call__(self, *given: Any, **keywords: Any) -> Any:
        named = with_outputs(self.prim_func, self.result_idx, given)
        blanks = [list(named.values())[index] for index in self.result_idx]
        invocation = Invocation(given, keywords, named, blanks[0] if len(blanks) == 1 else blanks)
        self._sink.launched(self._launch(invocation))
        return invocation.result

    def announce(self, made: Sequence[tuple[dict[str, Any], Any]] = ()) -> None:
        """Tells of the kernel with no tensors. `made` has each config of its autotuner, with that config's kernel."""
        self._rivals = [kernel.adapter.as_rival(config) for config, kernel in made]
        self._sink.loaded(self._launch(None))

    def as_rival(self, config: dict[str, Any]) -> TileLangVariant:
        return TileLangVariant(
            replace(self.compilation, is_tuned=True), factories.call_of(self._kernel), config, *self._builders
        )

    def _launch(self, invocation: Invocation | None) -> TileLangLaunch:
        variants = self._rivals or [
            TileLangVariant(self.compilation, factories.call_of(self._kernel), {}, *self._builders)
        ]
        return TileLangLaunch(variants, self._options, invocation)

    def _real_function(self, changes: tuple[tuple[str, int], ...]) -> Any:
        call = factories.call_of(self._kernel)
        function = call.changed(dict(changes)).function() if call and changes else self.prim_func
        return self._make_adapter(copy.copy(self._kernel), function, self._outputs).func

    def _healed_function(self) -> Any:
        def compile_(changed: TileLangCompilation) -> Any:
            return written.compile(changed).adapter._real_function(())

        written, room = Written.of(self._kernel), room_of(self._options.device)
        return building.build(written.compilation, room, self._options.prefer, building.measure_now, compile_)[1]

    def get_kernel_source(self, *_: Any, **__: Any) -> str:
        return "// No code is generated on a virtual GPU.\n"

    get_host_source = get_kernel_source


class TileLangCapture:
    def __init__(self, patches: Monkeypatches, options: CaptureOptions, sink: LaunchSink) -> None:
        self._patches, self._options, self._sink = patches, options, sink
        self._is_measuring = False

    def watch(self, jit: Any) -> None:
        """Any use of TileLang leaves a gap, unless it is measured."""
        for class_name, name in (("JITImpl", "__call__"), ("JITKernel", "__init__")):
            if kind := getattr(jit, class_name, None):
                self._patches.wrap(kind, name, self._used)
            else:
                self._unmeasured()

    def install(self, tilelang: Any) -> None:
        if importlib.util.find_spec("tilelang.jit") is None:
            self._unmeasured()
        elif internals.has_hooks() and not (self._options.is_impersonated or self._options.device.is_amd):
            patches, self._is_measuring = self._patches, True
            factories.follow()
            patches.set(type(tilelang.env), "is_cache_enabled", lambda _: False)  # a stored kernel passes no hook
            if not internals.has_nvcc():  # with no toolkit, TileLang assumes that there is no GPU
                patches.set(tilelang.contrib.nvcc, "find_cuda_path", lambda: self._options.folder)
            patches.wrap(tilelang.JITKernel, "_compile_and_create_adapter", self._stand_in)
            patches.wrap(tilelang.autotuner.AutoTuner, "run", self._tune)

    def _used(self, original: Any, /, *arguments: Any, **keywords: Any) -> Any:
        if not self._is_measuring:
            self._unmeasured()
        return original(*arguments, **keywords)

    def _unmeasured(self) -> None:
        if self._options.is_impersonated:
            message = "TileLang's kernels cannot be executed as those of another GPU"
            self._gap(message, "leave out --execute to measure them")
        elif self._options.device.is_amd:
            self._gap("TileLang's kernels are not measured for AMD GPUs", "switch TileLang off for this check")
        else:
            message = f"the kernels of TileLang {internals.version()} cannot be seen, since its insides have moved"
            self._gap(message, f"TileLang {internals.KNOWN_TO_WORK} are known to work")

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
            return AdapterStandIn(kernel, outputs, original, self._options, self._sink)

    def _tune(self, _: Any, tuner: Any, /, *__: Any, **___: Any) -> Any:
        """Nothing is timed: all configs are one launch, and the script goes on with the first that compiles."""
        configs, made = _configs_of(tuner), []
        for config in configs:
            with contextlib.suppress(Exception):  # the autotuner skips it too
                made.append((config, _kernel_of(tuner, config)))
        if configs and not made:
            raise RuntimeError(internals.NO_CONFIG)
        config, kernel = made[0] if made else ({}, _kernel_of(tuner, {}))
        if made and isinstance(kernel.adapter, AdapterStandIn):
            kernel.adapter.announce(made)  # tuning alone launches every config
        result = importlib.import_module("tilelang.autotuner.param").AutotuneResult
        if len(made) > 1:
            config = UntimedWinner(config, self._depends_on_winner)
        return result(latency=1.0, config=config or None, libcode="", func=kernel.prim_func, kernel=kernel)

    def _depends_on_winner(self) -> None:
        use = "uses the config that TileLang's autotuner finds fastest, and only one was followed"
        report_use_of_winner(self._sink, self._options.sites, use)
