"""Records every Triton launch, with each autotune config, while the real binder, heuristics and pruning run.

No config is ever timed. The autotuner is interrupted when it starts to benchmark, so there are no made-up timings
that it, or a subclass, could save. Its `best_config` then stands for every config that can win.
"""

import contextlib
import functools
import threading
from collections import OrderedDict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Protocol

import torch
from triton.runtime.autotuner import Autotuner, Heuristics

from shmemdoctor.analysis.space import bulk_of
from shmemdoctor.languages.common import assigned
from shmemdoctor.languages.triton import launcher_shims
from shmemdoctor.languages.triton.driver import StandIn
from shmemdoctor.languages.triton.launcher_shims import Call, changed_config, config_keywords, grid_of, layers_of
from shmemdoctor.made_up.timed import Race, as_won_by, races_in
from shmemdoctor.system.monkeypatches import Monkeypatches

_REMEMBERED_TUNINGS = 512


@dataclass(frozen=True)
class BoundConfig:
    """Describes one config of a launch."""

    kernel: StandIn
    config: Any = None
    call: Call | None = None
    """This is the call as it reached the JIT function."""
    grid: tuple[int, ...] = (1, 1, 1)

    @property
    def bulk(self) -> int:
        return bulk_of((*self.config.kwargs.values(), self.config.num_stages))


class FirstTuning(NamedTuple):
    """Describes the first launch with an autotune key."""

    site: str
    configs: list[BoundConfig]
    kept_alive: object
    """The key holds the ids of these objects, which must not pass to others."""


class Winners:
    """Holds the configs that can win. They are worked out only on demand, since that waits for the compiler."""

    def __init__(self, configs: list[BoundConfig], listener: "LaunchListener") -> None:
        self._configs, self._listener = configs, listener

    @functools.cached_property
    def possible(self) -> list[Any]:
        """Returns the configs that fit. The program goes on with the first, which has the largest tiles."""
        by_bulk = sorted(self._configs, key=lambda bound: bound.bulk, reverse=True)
        return [bound.config for bound in by_bulk if self._listener.fits(bound)] or [self._configs[0].config]

    @functools.cached_property
    def best_config(self) -> Any:
        """Returns the first winner, whose numbers carry those of the others with them."""
        configs = self.possible
        if len(configs) == 1:
            return configs[0]
        race = Race(len(configs), functools.partial(self._listener.decided_by_timing, self._configs[0].kernel.name))
        settings = [config_keywords(config) for config in configs]
        numbers = {name: race.timed([one.get(name) for one in settings]) for name in settings[0]}
        best = changed_config(configs[0], numbers)

        class Config(type(best)):  # type: ignore[misc]
            def __eq__(self, other: object) -> bool:
                return bool(race.agreed([config == other for config in configs]))

            def __hash__(self) -> int:
                return int(race.agreed([hash(config) for config in configs]))

            def __reduce_ex__(self, protocol: Any) -> Any:
                return object.__new__, (type(configs[0]),), vars(self)

        best.__class__ = Config
        return best


@dataclass
class InterceptedCall:
    call: Call | None
    """This is the call as the script made it, or None for a kernel that was compiled by hand."""
    configs: list[BoundConfig] = field(default_factory=list)
    warmup: bool = False
    tuner: Any = None
    winners: Winners | None = None
    """This is set where the autotuner would time its configs."""
    earlier: FirstTuning | None = None
    """The winner of this launch, which had the same autotune key, serves here too."""
    reused: list[BoundConfig | None] = field(default_factory=list)
    """These are the earlier launch's configs as this call binds them, or None where it does not."""
    is_alternative: bool = False
    """Says whether it is the launch that another winner of an autotuner would have led to."""
    arguments: tuple[Any, ...] = ()
    """A kernel that was compiled from a file of IR has these in place of a call."""


class LaunchListener(Protocol):
    def launched(self, intercepted: InterceptedCall) -> None: ...

    def here(self) -> str: ...

    def fits(self, bound: BoundConfig) -> bool: ...

    def decided_by_timing(self, kernel: str) -> None:
        """The program does what depends on which of this kernel's configs is the fastest."""


class _TuningStarts(BaseException):
    """Interrupts the autotuner at its first benchmark."""

    def __init__(self, call: Call, config: Any) -> None:
        self.call, self.config = call, config


class _LaunchState(threading.local):
    captured: InterceptedCall | None = None
    config: Any = None
    pruned: list[Any] | None = None
    muted = is_alternative = False


_thread = _LaunchState()


def is_launching() -> bool:
    return _thread.captured is not None or _thread.muted


def muted() -> contextlib.AbstractContextManager[None]:
    """The launches that are made inside this block are not reported."""
    return assigned(_thread, muted=True)


class TritonCapture:
    """While this is installed, `triton.compile` must return a `StandIn`."""

    def __init__(self, listener: LaunchListener) -> None:
        self._listener = listener
        self._tunings: OrderedDict[object, tuple[list[BoundConfig], Winners]] = OrderedDict()
        self._first_with_key: dict[str, FirstTuning] = {}

    def install(self, patches: Monkeypatches) -> None:
        launcher_shims.wrap_run(patches, _for_each_winner(self._run_function))
        patches.wrap_with_subclasses(Heuristics, {"run": _for_each_winner(self._run_layer)})
        hooks = {"run": _for_each_winner(self._run_tuner), "warmup": self._warm_tuner, "_bench": self._bench}
        patches.wrap_with_subclasses(Autotuner, {**hooks, "prune_configs": self._prune})
        patches.set(Autotuner, "best_config", property(_best_config, _set_best_config))

    @contextlib.contextmanager
    def _within(self, call: Call) -> Iterator[InterceptedCall]:
        """Returns the launch that this call is part of. The outermost layer reports it."""
        outer = _thread.captured
        if outer and outer.call and any(call.layer is layer for layer in layers_of(outer.call.layer)):
            yield outer
            return
        is_warmup = bool(call.keywords.get("warmup"))
        captured = InterceptedCall(call, warmup=is_warmup, is_alternative=_thread.is_alternative)
        with assigned(_thread, captured=captured, config=None):
            yield captured
        if captured.configs and not _thread.muted:
            self._listener.launched(captured)

    def _run_layer(self, run: Callable[..., Any], layer: Any, /, *arguments: Any, **keywords: Any) -> Any:
        with self._within(Call(layer, arguments, keywords)):
            return run(layer, *arguments, **keywords)

    def _run_function(self, run: Callable[..., Any], function: Any, /, *arguments: Any, **keywords: Any) -> Any:
        call = Call(function, arguments, keywords)
        with self._within(call) as captured:
            kernel = run(function, *arguments, **keywords)
            standing = kernel.result() if hasattr(kernel, "result") else kernel  # under AsyncCompileMode
            if isinstance(standing, StandIn) and not any(standing is known.kernel for known in captured.configs):
                config = _thread.config or _config_behind(captured.tuner, keywords)
                grid = (1, 1, 1) if keywords.get("warmup") else grid_of(call)
                captured.configs.append(BoundConfig(standing, config, call, grid))
            return kernel

    def _warm_tuner(self, warmup: Callable[..., Any], tuner: Any, /, *arguments: Any, **keywords: Any) -> Any:
        with self._within(Call(tuner, arguments, {**keywords, "warmup": True})) as captured:
            captured.tuner = tuner
            return warmup(tuner, *arguments, **keywords)

    def _run_tuner(self, run: Callable[..., Any], tuner: Any, /, *arguments: Any, **keywords: Any) -> Any:
        with self._within(Call(tuner, arguments, keywords)) as captured:
            if captured.tuner is tuner:  # a subclass calls its parent
                return run(tuner, *arguments, **keywords)
            captured.tuner, _thread.pruned = tuner, None
            tuner.cache_results = False
            try:
                return run(tuner, *arguments, **keywords)
            except _TuningStarts as start:
                call, config = start.call, start.config
            configs = _thread.pruned or tuner.configs
            return self._tune(captured, call, configs if config in configs else [config, *configs])

    def _prune(self, prune: Callable[..., Any], tuner: Any, /, *arguments: Any, **keywords: Any) -> Any:
        _thread.pruned = list(prune(tuner, *arguments, **keywords))
        is_tuning = _thread.captured and _thread.captured.tuner is tuner and not _thread.captured.warmup
        # From 3.8 a single config is taken with no benchmark, which is where a tuning is noticed.
        return _thread.pruned * 2 if is_tuning and len(_thread.pruned) == 1 else _thread.pruned

    def _bench(self, bench: Callable[..., Any], tuner: Any, /, *arguments: Any, config: Any, **keywords: Any) -> Any:
        if _thread.captured and _thread.captured.tuner is tuner:
            raise _TuningStarts(Call(tuner, arguments, keywords), config)
        return bench(tuner, *arguments, config=config, **keywords)

    def _tune(self, captured: InterceptedCall, call: Call, configs: list[Any]) -> Any:
        """Binds every config, and those that an earlier launch with the same key may have chosen."""
        tuner, key = call.layer, launcher_shims.tuning_key(call.layer, call.named)
        self._bind(call, configs[0])
        first = captured.configs[0]
        situation = (key, first.kernel.hash, first.grid, len(configs), _visible_arguments(call))
        if known := self._tunings.get(situation):
            captured.configs[1:], captured.winners = known
        else:
            for config in configs[1:]:
                self._bind(call, config)
            kept = [replace(one, call=None) for one in captured.configs]  # without the tensors
            if earlier := self._first_with_key.get(key):
                captured.earlier, captured.reused = earlier, self._reused(captured, call, earlier)
            else:
                kept_alive = tuner, launcher_shims.key_values(tuner, call.named)
                self._first_with_key[key] = FirstTuning(self._listener.here(), kept, kept_alive)
            captured.winners = Winners(kept, self._listener)
            self._tunings[situation] = kept[1:], captured.winners
            if len(self._tunings) > _REMEMBERED_TUNINGS:
                self._tunings.popitem(last=False)
        tuner.best_config = captured.winners
        # Again, since the hooks of the other configs may have changed the arguments.
        kernel = first.kernel if known else self._bind(call, configs[0])
        tuner.nargs = None
        return kernel

    def _reused(self, captured: InterceptedCall, call: Call, earlier: FirstTuning) -> list[BoundConfig | None]:
        own, reused = captured.configs, []
        for tried in earlier.configs:
            captured.configs = [bound for bound in own if bound.config is tried.config]
            if not captured.configs:
                with contextlib.suppress(Exception):  # it is pruned here, so it may not even bind
                    self._bind(call, tried.config)
            reused.append(captured.configs[0] if captured.configs else None)
        captured.configs = own
        return reused

    def _bind(self, call: Call, config: Any) -> Any:
        if conflicts := call.keywords.keys() & config.kwargs.keys():
            raise ValueError(f"Conflicting meta-parameters: {', '.join(conflicts)} come from the call and the config")
        chosen = config_keywords(config)
        if config.pre_hook:
            config.pre_hook({**call.named, **chosen})
        _thread.config = config
        try:
            return call.layer.fn.run(*call.arguments, **{**call.keywords, **chosen})
        finally:
            _thread.config = None


def _for_each_winner(hook: Callable[..., Any]) -> Callable[..., Any]:
    """A launch that is given a number of a `best_config` is made once for each config that can win."""

    def launch(run: Callable[..., Any], layer: Any, /, *arguments: Any, **keywords: Any) -> Any:
        race = next(races_in((*arguments, *keywords.values())), None) if Race.has_any else None
        if race is None:
            return hook(run, layer, *arguments, **keywords)
        winners = [*range(1, race.winners), 0]
        if _thread.captured:  # inside another layer's launch, no further one can be made
            race.on_doubt()
            winners = [0]
        try:
            for winner in winners:
                _thread.is_alternative = winner != 0
                given = {name: as_won_by(value, race, winner) for name, value in keywords.items()}
                kernel = hook(run, layer, *as_won_by(arguments, race, winner), **given)
        finally:
            _thread.is_alternative = False
        return kernel

    return launch


def _best_config(tuner: Any) -> Any:
    if "best_config" not in vars(tuner):
        raise AttributeError(f"{type(tuner).__name__!r} object has no attribute 'best_config'")
    known = vars(tuner)["best_config"]
    return known.best_config if isinstance(known, Winners) else known


def _set_best_config(tuner: Any, config: Any) -> None:
    vars(tuner)["best_config"] = config


def _config_behind(tuner: Any, keywords: dict[str, Any]) -> Any:
    """Finds the config of an autotuner that chose without benchmarking."""
    if tuner is None:
        return None
    known = vars(tuner).get("best_config")
    configs = tuner.configs if isinstance(known, Winners) else (known, *tuner.configs)
    for config in filter(None, configs):
        if all(keywords.get(name) == value for name, value in config_keywords(config).items()):
            return config
    return None


def _visible_arguments(call: Call) -> str:
    """Returns all that a heuristic or Triton's binder can see of the arguments, short of the values in tensors."""

    def visible(value: Any) -> object:
        if isinstance(value, torch.Tensor):
            return value.dtype, value.shape, value.stride(), value.data_ptr() % 16
        if isinstance(value, (tuple, list)):
            return [visible(item) for item in value]
        return visible(list(vars(value).values())) if hasattr(value, "block_shape") else value

    with torch._C.DisableTorchFunction():
        keywords = [(name, visible(value)) for name, value in call.keywords.items() if name != "grid"]
        return repr((visible(call.arguments), keywords))
