"""Reports each call of a Helion kernel, with every config that its autotuner would time."""

import contextlib
import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from shmemdoctor.analysis.verdicts import fits, is_undecided, refusal_of
from shmemdoctor.languages.helion import compilation, configs, fixes, internals
from shmemdoctor.languages.helion.compilation import HelionVariant, HostFunction, traced
from shmemdoctor.languages.helion.launch import BaselineLaunch, HelionLaunch, OpenLaunch, TunedLaunch
from shmemdoctor.languages.interface import CaptureOptions, Inheritance, LaunchSink, Rival
from shmemdoctor.languages.triton import launcher_shims
from shmemdoctor.model import Depth, Footprint
from shmemdoctor.system.monkeypatches import Monkeypatches
from shmemdoctor.tensors.arguments import map_tensors, tensors_of

_GIVE_A_CONFIG = "give the kernel a config"


class Contenders(NamedTuple):
    """Holds the configs that are measured as one launch of this kind. The first stands for the winner."""

    configs: list[Any]
    kind: type[HelionLaunch] = HelionLaunch


class UntimedSearch:
    """Works out whether Helion's autotuner would survive, with nothing timed.

    The autotuner first computes the expected result, and ends the program if it cannot. It then skips each config that
    does not run, and ends the program if none is left. So a baseline and one config that run show that it survives.
    """

    def __init__(self, bound: Any, arguments: tuple[Any, ...], options: CaptureOptions, sink: LaunchSink) -> None:
        self._bound, self._options, self._sink = bound, options, sink
        self._site = internals.users_line(options.sites)
        with compilation.blanks_of(arguments, bound.env.device) as blanks:  # the program's own must be free to go
            self._arguments = blanks

    def among(self, listed: list[Any], arguments: tuple[Any, ...]) -> Contenders:
        usable = list(self._generated(internals.filtered(self._bound, listed)))
        if not usable:
            self._gap("has no config left to time", "mend its configs, or its autotune_config_filter")
            return Contenders(listed[:1], TunedLaunch)
        winner = next(filter(self._runs, usable), None)
        if winner is None:
            return Contenders(usable, TunedLaunch)
        if failed := self._failed_baseline(arguments):
            variants = [self._variant(config) for config in failed]
            self._sink.loaded(BaselineLaunch(variants, arguments, self._options))
        return Contenders([winner, *(config for config in usable if config is not winner)], TunedLaunch)

    def open(self, arguments: tuple[Any, ...]) -> Contenders:
        if failed := self._failed_baseline(arguments):
            return Contenders(failed, BaselineLaunch)
        certain = self._generated(internals.filtered(self._bound, internals.first_configs(self._bound)))
        witness = next(filter(self._runs, certain), None)
        if witness is None:
            reason = "starts from no config that fits, so it ends the program unless it draws one at random"
            self._gap(reason, f"{_GIVE_A_CONFIG}, or add one that fits to its autotune_seed_configs")
            references = list(internals.reference_configs(self._bound))
            witness = next(filter(self._runs, references), references[-1])
        return Contenders([witness], OpenLaunch)

    def inheritance(self, later: list[HelionVariant]) -> Inheritance | None:
        """Returns the listed configs that can have won, unless this call launches them as the tuned one did."""
        pairs = [(one.host.rehearse(self._arguments), one) for one in later]
        if all((old.compilation.key, old.dispatch) == (new.compilation.key, new.dispatch) for old, new in pairs):
            return None
        rivals = [
            Rival(old.compilation, new.compilation, new.dispatch) for old, new in pairs if self._runs(old.host.config)
        ]
        later_site = internals.users_line(self._options.sites)
        return Inheritance(self._site, ("Helion's specialization",), (), rivals, later_site)

    def check_reuse(self, call: HelionVariant, arguments: tuple[Any, ...]) -> None:
        """An open search's winner may fill the GPU, and also serves calls that Triton compiles in another way."""
        if call.compilation.key == call.host.rehearse(self._arguments).compilation.key:
            return
        deep = call.host.changed(configs.deepened(self._bound, call.host.config))
        searched, later = (deep.rehearse(given).compilation for given in (self._arguments, arguments))
        before, now = (self._sink.footprint(one, "allocation").shared for one in (searched, later))
        if before is None or now is None or now > before:
            message = (
                f"{self._bound.kernel.name} reuses the winner of Helion's search, which is not known, "
                "and the same config needs more shared memory for this call than for the one that was tuned"
            )
            advice = f"{_GIVE_A_CONFIG}, or a key= that tells these calls apart"
            self._sink.gap("autotune-key", message, internals.users_line(self._options.sites), advice)

    def _failed_baseline(self, arguments: tuple[Any, ...]) -> list[Any]:
        """Returns the configs that it would try for the expected result, unless one of them runs."""
        baseline = self._bound.settings.autotune_baseline_fn
        if baseline is not None:
            baseline(*map_tensors(arguments, lambda tensor: tensor.detach().clone()))  # it may launch kernels too
            return []
        failed = []
        for config in internals.reference_configs(self._bound):
            if self._runs(config):
                return []
            failed.append(config)
            problem = self._footprint(self._variant(config)).problem
            if problem and problem.kind != "rejected":
                break
        return failed

    def _generated(self, candidates: Iterable[Any]) -> Iterator[Any]:
        """The autotuner skips a config for which Helion generates no code."""
        for config in candidates:
            try:
                self._bound.compile_config(config, is_rival=True)
            except Exception:
                continue
            yield config

    def _runs(self, config: Any) -> bool:
        variant, device = self._variant(config), self._options.device
        footprint = self._footprint(variant)
        if refusal_of(footprint, variant.dispatch, device) or is_undecided(footprint, variant.dispatch, device):
            return False
        return fits(footprint, device)

    def _footprint(self, variant: HelionVariant) -> Footprint:
        """Only a binary shows how many blocks of a cooperative grid run at once."""
        depth: Depth = "binary" if variant.dispatch.is_cooperative else "allocation"
        with self._sink.blame():
            return self._sink.footprint(variant.compilation, depth)

    def _variant(self, config: Any) -> HelionVariant:
        host: HostFunction = self._bound.compile_config(config).hosts[0]
        with self._sink.blame():
            return host.rehearse(self._arguments)

    def _gap(self, reason: str, advice: str) -> None:
        message = f"Helion's autotuner for {self._bound.kernel.name} {reason}"
        self._sink.gap("helion", message, internals.users_line(self._options.sites), advice)


class HostStandIn:
    """Stands where Helion keeps the host function of the config that it has chosen."""

    def __init__(
        self,
        candidates: Sequence[HostFunction],
        options: CaptureOptions,
        sink: LaunchSink,
        kind: type[HelionLaunch] = HelionLaunch,
        search: UntimedSearch | None = None,
    ) -> None:
        """`search` is given if an autotuner chooses the config."""
        self.hosts, self._kind, self._search = candidates, kind, search
        self._options, self._sink = options, sink
        self._others: dict[object, list[HelionVariant]] = {}
        functools.update_wrapper(self, candidates[0].function)

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        return self.hosts[0].run(arguments, keywords, functools.partial(self._report, arguments))

    def announce(self, arguments: tuple[Any, ...]) -> None:
        """Reports the launch that these arguments would give, and does not make it."""
        with self._sink.blame():
            launch = self._kind([host.rehearse(arguments) for host in self.hosts], arguments, self._options)
        self._sink.loaded(launch)

    def _report(self, arguments: tuple[Any, ...], first: HelionVariant) -> None:
        with self._sink.blame():
            key = (first.compilation.key, first.launch.grid, *(tensor.shape for tensor in tensors_of(arguments)))
            is_new = key not in self._others
            if is_new:
                self._others[key] = [host.rehearse(arguments) for host in self.hosts[1:]]
            variants = [first, *self._others[key]]
            launch = self._kind(variants, arguments, self._options)
            if is_new and self._search and self._kind is OpenLaunch:
                self._search.check_reuse(first, arguments)
            elif is_new and self._search and self._kind is TunedLaunch:
                launch.inherits = self._search.inheritance(variants)
        self._sink.launched(launch)


class HelionCapture:
    def __init__(self, options: CaptureOptions, sink: LaunchSink) -> None:
        self._options, self._sink = options, sink

    def install(self, patches: Monkeypatches) -> None:
        bound = internals.bound_kernel()
        patches.wrap(internals.config_class(), "__init__", self._note_site)
        patches.wrap(bound, "__init__", self._bind)
        patches.wrap(bound, "to_triton_code", self._generate)
        patches.wrap(bound, "compile_config", self._compile)
        patches.wrap(bound, "autotune", self._autotune)
        launcher_shims.wrap_run(patches, compilation.divert)

    def _note_site(self, initialise: Any, config: Any, /, *arguments: Any, **keywords: Any) -> None:
        initialise(config, *arguments, **keywords)
        if not internals.is_running("default_config", "autotune_reference_config", "shrink_block_sizes_once"):
            setattr(config, configs.WRITTEN_AT, internals.users_line(self._options.sites))

    def _bind(self, initialise: Any, bound: Any, kernel: Any, *arguments: Any, **keywords: Any) -> None:
        backend = kernel.settings.backend
        if backend != "triton":
            self._gap(kernel, f"it uses Helion's {backend} backend", "give it the backend triton for this check")
        with self._gap_on_error(kernel), traced():
            initialise(bound, kernel, *arguments, **keywords)

    def _generate(self, generate: Any, *arguments: Any, **keywords: Any) -> Any:
        with traced():
            return generate(*arguments, **keywords)

    def _compile(
        self, compile_: Any, bound: Any, config: Any = None, *, is_rival: bool = False, **keywords: Any
    ) -> Any:
        """The error of a rival is no gap, since the autotuner skips it."""
        if bound.settings.backend != "triton":
            return compile_(bound, config, **keywords)
        with contextlib.nullcontext() if is_rival else self._gap_on_error(bound.kernel):
            config = bound._require_implicit_config() if config is None else configs.as_config(config)
            host = HostFunction(bound, config, functools.partial(compile_, **keywords), self._options)
        if hasattr(config, configs.WON_FOR) and getattr(config, configs.WON_FOR) != _tuned_for(bound):
            reason = "it is given the winner of an autotune for other arguments, and that winner is not known"
            self._gap(bound.kernel, reason, "autotune it for these arguments too, or write the config down")
        return HostStandIn([host], self._options, self._sink)

    def _autotune(self, _: Any, bound: Any, arguments: Any, *, force: bool = True, **options: Any) -> Any:
        """Nothing is timed. The first config stands for the winner."""
        arguments = bound.kernel.normalize_args(*arguments)
        if bound.settings.backend != "triton":
            config = next(iter(bound.kernel.configs), None) or bound.config_spec.default_config()
            bound.set_config(config)
            return config
        search = UntimedSearch(bound, arguments, self._options, self._sink)
        listed, kind = self._rivals(bound, search, arguments, force or bound.settings.force_autotune, options)
        bound.set_config(listed[0])
        candidates = [bound.compile_config(config).hosts[0] for config in listed]
        bound._run = HostStandIn(candidates, self._options, self._sink, kind, search)
        if kind is not HelionLaunch and internals.is_fused_after_tuning(bound):
            reason = "torch.compile fuses other operators into whichever config wins"
            self._gap(bound.kernel, reason, "give the kernel a single config")
        # Where the script asks for autotuning itself, it may never call the kernel.
        if not internals.is_running("ensure_config_exists"):
            bound._run.announce(arguments)
        return listed[0] if kind is HelionLaunch else configs.as_winner(listed[0], _tuned_for(bound))

    def _rivals(
        self, bound: Any, search: UntimedSearch, arguments: tuple[Any, ...], is_forced: bool, options: dict[str, Any]
    ) -> Contenders:
        listed = bound.kernel.configs
        if is_forced or not listed:
            if bound.settings.autotune_effort == "none":
                return Contenders([bound.config_spec.default_config()])
            bound.settings.check_autotuning_disabled()
            with self._gap_on_error(bound.kernel):
                listed = internals.own_choices(bound, arguments, options)
                if listed is None:
                    return search.open(arguments)
            if not listed:
                reason = "a search of the program's own chooses its config, and any figure here is for the default one"
                self._gap(bound.kernel, reason, "give the kernel the config that the search chooses")
                return Contenders([bound.config_spec.default_config()], OpenLaunch)
        if len(listed) == 1:
            return Contenders(listed)
        with self._gap_on_error(bound.kernel):
            return search.among(list(map(configs.as_config, listed)), arguments)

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


def _tuned_for(bound: Any) -> str:
    return f"{fixes.source_of(bound.kernel)} {fixes.layout_of(bound)}"
