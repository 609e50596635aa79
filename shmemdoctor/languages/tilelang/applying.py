"""Makes the factories that a fixes file names build their kernels with working arguments."""

from collections.abc import Callable, Sequence

import torch

from shmemdoctor.files.fixes import Entry, digest_of
from shmemdoctor.files.staleness import say
from shmemdoctor.languages.interface import Measure
from shmemdoctor.languages.tilelang import factories, internals
from shmemdoctor.languages.tilelang.compilation import TileLangCompilation
from shmemdoctor.languages.tilelang.factories import FactoryCall


class Fixes:
    def __init__(
        self,
        entries: Sequence[Entry],
        measure: Measure,
        on_use: Callable[[Entry], object],
        on_stale: Callable[[str], object],
    ) -> None:
        self._entries, self._measure, self._on_use, self._on_stale = entries, measure, on_use, on_stale

    def install(self) -> None:
        if internals.has_hooks():
            factories.follow()
            factories.rewriters.append(self.rewritten)
        else:
            self._on_stale(f"no fix is applied to TileLang {internals.version()}; {internals.KNOWN_VERSIONS} work")

    def rewritten(self, call: FactoryCall) -> FactoryCall:
        """An autotuner compiles each of its configs through here, so one of them becomes the working one."""
        own = [one for one in self._entries if (one.recipe.kernel, one.recipe.file) == (call.code.co_name, call.file)]
        place = current_arch(), internals.version(), call.source
        current = [entry for entry in own if (entry.arch, entry.triton, entry.recipe.source) == place]
        if own and not current:
            what = "another GPU, another TileLang or another version of its source"
            self._on_stale(f"the fix for {call.code.co_name} is stale and is not applied: it is for {what}")
        exact = (entry for entry in current if entry.recipe.original == digest_of(call.values))
        entry = next(exact, None) or next((entry for entry in current if self._also_serves(entry, call)), None)
        if entry is None:
            return call
        self._on_use(entry)
        return call.changed(entry.recipe.change)

    def _also_serves(self, entry: Entry, call: FactoryCall) -> bool:
        """Stages and threads serve other sizes too, where the kernel as written would overflow and then fits."""
        recipe = entry.recipe
        if recipe.reach != "kernel" or not {**recipe.config, **recipe.was}.items() <= call.values.items():
            return False
        written = self._need(call)
        return written > entry.limit and 0 <= self._need(call.changed(recipe.change)) <= entry.limit

    def _need(self, call: FactoryCall) -> int:
        """Returns -1 if it is not known."""
        target = internals.target_for(torch.cuda.get_device_capability())
        try:
            compilation = TileLangCompilation(call.function(), target, dict(call.jit.pass_configs or {}))
        except Exception:  # raised by the user's own code
            return -1
        shared = self._measure(compilation, "allocation").shared
        return -1 if shared is None else shared


def current_arch() -> str:
    return "sm_{}{}".format(*torch.cuda.get_device_capability())


def tell_of(entry: Entry) -> None:
    say(f"{entry.recipe.kernel} is built with {entry.change}")
