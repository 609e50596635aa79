"""Makes the factories that a fixes file names build their kernels with working arguments."""

from collections.abc import Callable, Sequence

import torch

from shmemdoctor.languages.interface import Measure
from shmemdoctor.languages.tilelang import factories, internals
from shmemdoctor.languages.tilelang.compilation import TileLangCompilation
from shmemdoctor.languages.tilelang.factories import FactoryCall
from shmemdoctor.store.fixes import Entry
from shmemdoctor.store.staleness import current_entries, say


def install(entries: Sequence[Entry], measure: Measure, on_stale: Callable[[str], object]) -> None:
    def rewritten(call: FactoryCall) -> FactoryCall:
        """An autotuner compiles each of its configs through here, so one of them becomes the working one."""
        own = [one for one in entries if (one.recipe.kernel, one.recipe.file) == (call.code.co_name, call.file)]
        own = own and current_entries(
            own, current_arch(), "TileLang", internals.version(), call.source.__eq__, on_stale
        )
        if (entry := entry_for(call, own, measure)) is None:
            return call
        say(f"{entry.recipe.kernel} is built with {entry.change}")
        return call.changed(entry.recipe.change)

    if internals.has_hooks():
        factories.follow()
        factories.rewriters.append(rewritten)
    else:
        on_stale(f"no fix is applied to TileLang {internals.version()}; {internals.KNOWN_VERSIONS} work")


def entry_for(call: FactoryCall, entries: Sequence[Entry], measure: Measure) -> Entry | None:
    """The entries are for this factory's source, on this GPU."""
    alike = [one for one in entries if {**one.recipe.config, **one.recipe.was}.items() <= call.values.items()]
    exact = (entry for entry in alike if _was_measured(entry, call))
    return next(exact, None) or next((entry for entry in alike if _also_serves(entry, call, measure)), None)


def current_arch() -> str:
    return "sm_{}{}".format(*torch.cuda.get_device_capability())


def _was_measured(entry: Entry, call: FactoryCall) -> bool:
    recipe = entry.recipe
    is_same = bool(call.identity) and call.identity == recipe.original
    return is_same and call.changed(recipe.change).identity == recipe.specialization


def _also_serves(entry: Entry, call: FactoryCall, measure: Measure) -> bool:
    """Stages and threads serve other sizes too, where the kernel as written would overflow and then fits."""
    recipe = entry.recipe
    if recipe.reach != "kernel":
        return False
    return need_of(call, measure) > entry.limit and 0 <= need_of(call.changed(recipe.change), measure) <= entry.limit


def need_of(call: FactoryCall, measure: Measure) -> int:
    """Returns -1 if it is not known."""
    target = internals.target_for(torch.cuda.get_device_capability())
    try:
        compilation = TileLangCompilation(call.function(), target, dict(call.factory.pass_configs or {}))
    except Exception:  # raised by the user's own code
        return -1
    shared = measure(compilation, "allocation").shared
    return -1 if shared is None else shared
