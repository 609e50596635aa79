"""Describes a Helion launch that has just failed on a real GPU, or an autotuner that has found no config there."""

import functools
import inspect
import os
from collections.abc import Callable, Sequence
from typing import Any

from shmemdoctor.files.fixes import Entry
from shmemdoctor.hooks.monkeypatches import Monkeypatches
from shmemdoctor.languages.helion import configs, fixes, hosts, internals
from shmemdoctor.languages.helion.watching import Compiled
from shmemdoctor.languages.interface import Effects, Failure, Measure
from shmemdoctor.languages.triton.compat.compiler import caches
from shmemdoctor.languages.triton.compat.launcher import functions
from shmemdoctor.languages.triton.compat.launcher.layers import Call
from shmemdoctor.languages.triton.compat.launcher.watching import may_be_avoided
from shmemdoctor.languages.triton.fixes.failures import current_device, effects_of, excess_in
from shmemdoctor.model import Device, Fix
from shmemdoctor.source.sites import Sites


class _HelionFailure(Failure):
    language, overflow_name, built_on = "helion", "OutOfResources", ("triton",)

    def __init__(self, bound: Any, arguments: tuple[Any, ...], error: Exception, listed: Sequence[Any]) -> None:
        self._bound, self._arguments, self.error, self._listed = bound, arguments, error, listed
        self.name, self.source, self.identity = bound.kernel.name, fixes.source_of(bound.kernel), (bound, str(error))
        self.version, self.site = internals.version(), internals.users_line(Sites(os.getcwd()))

    def device(self) -> Device:
        return current_device()

    def replay(self, copy: Callable[[Any], Any]) -> Callable[[], object]:
        return self._announce

    def _announce(self) -> None:
        forget = functools.cache(functions.forget_kernels)

        def run_afresh(run: Any, function: Any, /, *arguments: Any, **keywords: Any) -> Any:
            forget(function)  # it still holds what the real compiler gave
            return run(function, *arguments, **keywords)

        caches.keep_binaries()
        functions.wrap_run(Monkeypatches(), run_afresh)
        first, *others = map(self._bound.compile_config, self._listed)
        first.beside(others, is_timed=self.is_from_autotuner).announce(self._arguments)

    def _healed(self, entries: Sequence[Entry]) -> tuple[Entry | None, Any]:
        found = (fixes.fixed(self._bound, config, entries, lambda _: None) for config in self._listed)
        return next(filter(None, found), (None, None))


class LaunchFailure(_HelionFailure):
    is_ranked = True

    def __init__(
        self, compiled: Compiled, arguments: tuple[Any, ...], launch: "functools.partial[Any]", error: Exception
    ) -> None:
        """`launch` is the host function's call of its launcher."""
        super().__init__(compiled.bound, arguments, error, [configs.as_config(compiled.config)])
        kernel, _grid, *given = launch.args
        self._compiled, self._launcher, self.excess = compiled, launch.func, excess_in(error)
        self._call = Call(kernel, tuple(given), launch.keywords)

    def effects(self) -> Effects:
        return effects_of(self._call)

    def launcher(self, fix: Fix, copy: Callable[[Any], Any]) -> Callable[[], object] | None:
        config = fix.recipe and configs.changed(self._bound, self._listed[0], fix.recipe.change)
        return self._launcher_for(config, self._call.with_tensors(copy)) if config else None

    def retry(self, entries: Sequence[Entry], measure: Measure, on_use: Callable[[Entry], object]) -> tuple[Any] | None:
        """Later calls take the working config from the start."""
        entry, config = self._healed(entries)
        if entry is None or (launch := self._launcher_for(config, self._call)) is None:
            return None
        try:
            result = launch()
        except Exception as error:
            if may_be_avoided(error):
                return None
            raise
        self._compiled.config, self._compiled.host = config, self._host_for(config)
        on_use(entry)
        return (result,)

    def _host_for(self, config: Any) -> Any:
        return inspect.unwrap(self._bound.compile_config(config))

    def _launcher_for(self, config: Any, real: Call) -> Callable[[], object] | None:
        grid, rehearsed = hosts.launch_of(self._host_for(config), self._arguments, self._bound.env.device)
        if (call := hosts.with_tensors_of(real, rehearsed)) is None:
            return None
        return functools.partial(self._launcher, call.layer, grid, *call.arguments, **call.keywords)


class TunerFailure(_HelionFailure):
    overflow_name, is_from_autotuner = "an error of Helion's autotuner", True

    def retry(self, entries: Sequence[Entry], measure: Measure, on_use: Callable[[Entry], object]) -> tuple[Any] | None:
        """The working config becomes the winner."""
        entry, config = self._healed(entries)
        if entry is None:
            return None
        self._bound.set_config(config)
        on_use(entry)
        return (config,)
