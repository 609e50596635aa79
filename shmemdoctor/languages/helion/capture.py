"""Reports each call of a Helion kernel with every config that its autotuner would time."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any

from shmemdoctor.analysis.limits import fits
from shmemdoctor.hooks.monkeypatches import Monkeypatches
from shmemdoctor.languages.helion import configs, hosts, internals
from shmemdoctor.languages.helion.fakes import traced
from shmemdoctor.languages.helion.hosts import Host, Variant
from shmemdoctor.languages.helion.launch import HelionLaunch, TunedLaunch
from shmemdoctor.languages.interface import CaptureOptions, LaunchSink
from shmemdoctor.languages.triton.compat.launcher import functions
from shmemdoctor.tensors.arguments import tensors_of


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

    def beside(self, others: Sequence["Runner"], *, is_timed: bool) -> "Runner":
        """Returns the runner of all their configs as one launch."""
        candidates = [runner.hosts[0] for runner in (self, *others)]
        return Runner(candidates, TunedLaunch if is_timed else HelionLaunch, self._options, self._sink)

    def announce(self, arguments: tuple[Any, ...]) -> None:
        """Reports the launch that these arguments would give, and does not make it."""
        with self._sink.blame():
            launch = self._kind([host.rehearse(arguments) for host in self.hosts], arguments, self._options)
        self._sink.loaded(launch)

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
            self._gap(kernel, f"it uses Helion's {backend} backend", "give it the backend triton for this check")
        with self._gap_on_error(kernel), traced():
            initialise(bound, kernel, *arguments, **keywords)

    def _generate(self, generate: Any, *arguments: Any, **keywords: Any) -> Any:
        with traced():
            return generate(*arguments, **keywords)

    def _compile(self, compile_: Any, bound: Any, config: Any = None, **keywords: Any) -> Any:
        if bound.settings.backend != "triton":
            return compile_(bound, config, **keywords)
        with self._gap_on_error(bound.kernel):
            config = bound._require_implicit_config() if config is None else configs.as_config(config)
            host = Host(bound, config, functools.partial(compile_, **keywords), self._options)
        return Runner([host], HelionLaunch, self._options, self._sink)

    def _autotune(self, _: Any, bound: Any, arguments: Any, *, force: bool = True, **options: Any) -> Any:
        """Nothing is timed. The first config stands for the winner."""
        arguments = bound.kernel.normalize_args(*arguments)
        if bound.settings.backend != "triton":
            bound.set_config(config := next(iter(bound.kernel.configs), None) or bound.config_spec.default_config())
            return config
        listed, is_timed = self._rivals(bound, arguments, force or bound.settings.force_autotune, options)
        bound.set_config(listed[0])
        first, *others = map(bound.compile_config, listed)
        bound._run = first.beside(others, is_timed=is_timed)
        # Where the script asks for autotuning itself, it may never call the kernel.
        if not internals.is_running("ensure_config_exists"):
            bound._run.announce(arguments)
        return listed[0]

    def _rivals(
        self, bound: Any, arguments: tuple[Any, ...], is_forced: bool, options: dict[str, Any]
    ) -> tuple[list[Any], bool]:
        """Returns the configs that are measured, and whether Helion would time them."""
        listed = bound.kernel.configs
        if is_forced or not listed:
            if bound.settings.autotune_effort == "none":
                return [bound.config_spec.default_config()], False
            bound.settings.check_autotuning_disabled()
            with self._gap_on_error(bound.kernel):
                listed = internals.own_choices(bound, arguments, options)
            if listed is None:
                return self._searched(bound, arguments), True
            if not listed:
                reason = "a search of the program's own chooses its config, and any figure here is for the default one"
                self._gap(bound.kernel, reason, "give the kernel the config that the search chooses")
                return [bound.config_spec.default_config()], True
        return (self._listed(bound, listed, arguments), True) if len(listed) > 1 else (listed, False)

    def _searched(self, bound: Any, arguments: tuple[Any, ...]) -> list[Any]:
        """The autotuner skips a config that overflows, so one that fits shows that it has something to choose."""
        message = f"Helion would time many configs for {bound.kernel.name}, so only its default one is measured"
        advice = "the winner is not known; give the kernel a config to have that one checked"
        self._sink.warn("decided-by-timing", message, internals.users_line(self._options.sites), advice)
        default = bound.config_spec.default_config()
        if self._fits(bound, default, arguments):
            self._require_reference(bound, arguments)
            return [default]
        return list(filter(None, (self._reference(bound, arguments), default)))

    def _listed(self, bound: Any, listed: list[Any], arguments: tuple[Any, ...]) -> list[Any]:
        """One that fits comes first, since the script or `torch.compile` may go on to use the winner by itself."""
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

    @contextlib.contextmanager
    def _gap_on_error(self, kernel: Any) -> Iterator[None]:
        """The gap is left at once, since the script may catch the error and go on by another path."""
        try:
            yield
        except Exception as error:
            summary = next(iter(str(error).strip().splitlines()), "")
            advice = "mend that error" if self._options.host else "if it works on a GPU, check it there with --execute"
            self._gap(kernel, f"Helion failed with {type(error).__name__}: {summary:.300}", advice)
            raise

    def _gap(self, kernel: Any, reason: str, advice: str) -> None:
        site = internals.users_line(self._options.sites)
        self._sink.gap("helion", f"{kernel.name} was not measured, since {reason}", site, advice)
