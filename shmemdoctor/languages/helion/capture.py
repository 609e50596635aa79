"""Reports each call of a Helion kernel on the virtual GPU, with every config that its autotuner would time."""

import functools
from collections.abc import Sequence
from typing import Any

from shmemdoctor.analysis.limits import fits
from shmemdoctor.hooks.monkeypatches import Monkeypatches
from shmemdoctor.languages.helion import configs, hosts, internals
from shmemdoctor.languages.helion.hosts import Host, Variant
from shmemdoctor.languages.helion.launch import HelionLaunch, TunedLaunch
from shmemdoctor.languages.helion.tracing import traced
from shmemdoctor.languages.interface import CaptureOptions, LaunchSink
from shmemdoctor.languages.triton.compat.launcher import functions
from shmemdoctor.tensors.arguments import tensors_of

_ADVICE = "check it on a GPU with --execute"


class Runner:
    """Stands where Helion keeps the host function of the config that it has chosen."""

    def __init__(
        self, candidates: Sequence[Host], kind: type[HelionLaunch], options: CaptureOptions, sink: LaunchSink
    ) -> None:
        self.hosts, self._kind, self._options, self._sink = candidates, kind, options, sink
        self._others: dict[object, list[Variant]] = {}
        functools.update_wrapper(self, candidates[0].function)

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        return self.hosts[0].run(arguments, keywords, functools.partial(self._report, arguments))

    def _report(self, arguments: tuple[Any, ...], first: Variant) -> None:
        with self._sink.blame():
            key = (first.compilation.key, first.launch.grid, *(tensor.shape for tensor in tensors_of(arguments)))
            if key not in self._others:
                self._others[key] = [host.rehearse(arguments) for host in self.hosts[1:]]
            launch = self._kind([first, *self._others[key]], arguments, self._options)
        self._sink.launched(launch)


class Capture:
    def __init__(self, options: CaptureOptions, sink: LaunchSink) -> None:
        self._options, self._sink = options, sink

    def install(self, patches: Monkeypatches) -> None:
        bound = internals.bound_kernel()
        patches.wrap(internals.config_class(), "__init__", self._note_site)
        patches.wrap(bound, "__init__", self._bind)
        patches.wrap(bound, "to_triton_code", self._generate)
        patches.wrap(bound, "compile_config", self._compile)
        patches.wrap(bound, "autotune", self._autotune)
        functions.wrap_run(patches, hosts.divert)

    def _note_site(self, initialise: Any, config: Any, /, *arguments: Any, **keywords: Any) -> None:
        initialise(config, *arguments, **keywords)
        if not internals.is_running("default_config", "autotune_reference_config", "shrink_block_sizes_once"):
            setattr(config, configs.WRITTEN_AT, internals.users_line(self._options.sites))

    def _bind(self, initialise: Any, bound: Any, kernel: Any, *arguments: Any, **keywords: Any) -> None:
        if (backend := kernel.settings.backend) != "triton":
            self._gap(kernel, f"it uses Helion's {backend} backend")
        try:
            with traced():
                initialise(bound, kernel, *arguments, **keywords)
        except Exception as error:
            self._failed(kernel, error)
            raise

    def _generate(self, generate: Any, *arguments: Any, **keywords: Any) -> Any:
        with traced():
            return generate(*arguments, **keywords)

    def _compile(self, compile_: Any, bound: Any, config: Any = None, **keywords: Any) -> Any:
        if bound.settings.backend != "triton":
            return compile_(bound, config, **keywords)
        try:
            config = bound._require_implicit_config() if config is None else bound._normalize_config(config)
            host = Host(bound, config, functools.partial(compile_, **keywords), self._options)
        except Exception as error:
            self._failed(bound.kernel, error)
            raise
        return Runner([host], HelionLaunch, self._options, self._sink)

    def _autotune(self, _: Any, bound: Any, arguments: Any, *, force: bool = True, **__: Any) -> Any:
        """Nothing is timed. The first config stands for the winner."""
        is_triton = bound.settings.backend == "triton"
        is_searched = force or bound.settings.force_autotune or not bound.kernel.configs
        listed = [bound.config_spec.default_config()] if is_searched else bound.kernel.configs
        arguments = bound.kernel.normalize_args(*arguments)
        is_timed = bound.settings.autotune_effort != "none" if is_searched else len(listed) > 1
        if is_triton and is_timed:
            listed = self._searched(bound, listed[0], arguments) if is_searched else self._listed(bound, arguments)
        bound.set_config(listed[0])
        if is_triton:
            candidates = [bound.compile_config(config).hosts[0] for config in listed]
            bound._run = Runner(candidates, TunedLaunch if is_timed else HelionLaunch, self._options, self._sink)
            # Where the script asks for autotuning itself, it may never call the kernel.
            if not internals.is_running("ensure_config_exists"):
                bound._run(*hosts.blanks(arguments))
        return listed[0]

    def _searched(self, bound: Any, default: Any, arguments: tuple[Any, ...]) -> list[Any]:
        """The autotuner skips a config that overflows, so one that fits shows that it has something to choose."""
        bound.settings.check_autotuning_disabled()
        message = f"Helion would time many configs for {bound.kernel.name}, so only its default one is measured"
        advice = "the winner is not known; give the kernel a config to have that one checked"
        self._sink.warn("decided-by-timing", message, internals.users_line(self._options.sites), advice)
        if self._fits(bound, default, arguments):
            self._require_reference(bound, arguments)
            return [default]
        return list(filter(None, (self._reference(bound, arguments), default)))

    def _listed(self, bound: Any, arguments: tuple[Any, ...]) -> list[Any]:
        """One that fits comes first, since the script or `torch.compile` may go on to use the winner by itself."""
        listed = bound.kernel.configs
        winner = next((config for config in listed if self._fits(bound, config, arguments)), None)
        if winner is None:
            return list(listed)
        self._require_reference(bound, arguments)
        return [winner, *(config for config in listed if config is not winner)]

    def _require_reference(self, bound: Any, arguments: tuple[Any, ...]) -> None:
        if bound.settings.autotune_baseline_fn is None and self._reference(bound, arguments) is None:
            message = f"Helion's autotuner first runs {bound.kernel.name} with a reference config, and none fits"
            advice = "give the kernel a single config, or an autotune_baseline_fn"
            self._sink.gap("helion", message, internals.users_line(self._options.sites), advice)

    def _reference(self, bound: Any, arguments: tuple[Any, ...]) -> Any:
        """Returns the config with which the autotuner would compute the expected result, if one fits."""
        references = internals.reference_configs(bound)
        return next((config for config in references if self._fits(bound, config, arguments)), None)

    def _fits(self, bound: Any, config: Any, arguments: tuple[Any, ...]) -> bool:
        (host,) = bound.compile_config(config).hosts
        with self._sink.blame():
            return fits(self._sink.footprint(host.rehearse(arguments).compilation, "allocation"), self._options.device)

    def _failed(self, kernel: Any, error: Exception) -> None:
        """This is said at once, since the script may catch the error and go on by another path."""
        summary = next(iter(str(error).strip().splitlines()), "")
        self._gap(kernel, f"Helion failed with {type(error).__name__}: {summary:.300}")

    def _gap(self, kernel: Any, reason: str) -> None:
        site = internals.users_line(self._options.sites)
        self._sink.gap("helion", f"{kernel.name} was not measured, since {reason}", site, _ADVICE)
