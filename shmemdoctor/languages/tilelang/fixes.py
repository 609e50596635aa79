"""Makes the factories that a fixes file names build their kernels with working arguments."""

from collections.abc import Sequence

import torch

from shmemdoctor.healing.telling import Message
from shmemdoctor.languages.interface import Measure
from shmemdoctor.languages.stored_fixes import Conditions, StoredFixes, tell_of_use
from shmemdoctor.languages.tilelang import factories, internals
from shmemdoctor.languages.tilelang.compilation import TileLangCompilation
from shmemdoctor.languages.tilelang.factories import FactoryCall
from shmemdoctor.store.fixes import EditEntry


def install(fixes: StoredFixes, measure: Measure) -> None:
    def rewritten(call: FactoryCall) -> FactoryCall:
        """An autotuner compiles each of its configs through here, so one of them becomes the working one."""
        named = fixes.of_kernel(call.code.co_name, call.file)
        if not named:
            return call
        current = fixes.current(named, Conditions(current_arch(), internals.version(), call.source))
        entry = _entry_serving(call, current, measure)
        if entry is None:
            return call
        tell_of_use(entry, Message.BUILT_WITH_FIX)
        return call.changed(entry.recipe.change)

    if internals.has_hooks():
        factories.follow()
        factories.rewriters.append(rewritten)
    else:
        fixes.warn(Message.NO_TILELANG_FIXES.text(version=internals.version(), known=internals.KNOWN_TO_WORK))


def _entry_serving(call: FactoryCall, entries: Sequence[EditEntry], measure: Measure) -> EditEntry | None:
    """Returns the entry that was measured for this very call, or else one that also serves it."""
    alike = [one for one in entries if {**one.recipe.config, **one.recipe.was}.items() <= call.values.items()]
    exact = (entry for entry in alike if _was_measured(entry, call))
    return next(exact, None) or next((entry for entry in alike if _also_serves(entry, call, measure)), None)


def current_arch() -> str:
    return "sm_{}{}".format(*torch.cuda.get_device_capability())


def _was_measured(entry: EditEntry, call: FactoryCall) -> bool:
    recipe = entry.recipe
    is_same = bool(call.identity) and call.identity == recipe.original
    return is_same and call.changed(recipe.change).identity == recipe.specialization


def _also_serves(entry: EditEntry, call: FactoryCall, measure: Measure) -> bool:
    """Stages and threads serve other sizes too, where the kernel as written would overflow and then fits."""
    recipe = entry.recipe
    if recipe.reach != "kernel":
        return False
    return need_of(call, measure) > entry.limit and 0 <= need_of(call.changed(recipe.change), measure) <= entry.limit


def need_of(call: FactoryCall, measure: Measure) -> int:
    """Returns the shared memory that the call's kernel needs, or -1 if that is not known."""
    target = internals.target_for(torch.cuda.get_device_capability())
    try:
        compilation = TileLangCompilation(call.function(), target, dict(call.factory.pass_configs or {}))
    except Exception:  # raised by the user's own code
        return -1
    shared = measure(compilation, "allocation").shared
    return -1 if shared is None else shared
