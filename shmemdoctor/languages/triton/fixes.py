"""Finds the kernels that a fixes file names, in the user's own process. Other kernels are not touched at all."""

import contextlib
import functools
import gc
import math
import os
from collections.abc import Callable, Sequence
from typing import Any

import triton
from triton.runtime.autotuner import Autotuner, Heuristics
from triton.runtime.jit import JITFunction

from shmemdoctor.languages.interface import Measure
from shmemdoctor.languages.triton import compiler_shims
from shmemdoctor.languages.triton import override as heuristics
from shmemdoctor.languages.triton.admission import guard, is_guarded
from shmemdoctor.languages.triton.compiler_shims import current_arch
from shmemdoctor.languages.triton.identity import identity_of
from shmemdoctor.languages.triton.launcher_shims import OtherLaunchError, layers_of
from shmemdoctor.languages.triton.override import Override
from shmemdoctor.store.fixes import Entry
from shmemdoctor.store.staleness import current_entries, say, warn
from shmemdoctor.system.monkeypatches import Monkeypatches

_KINDS = (JITFunction, Heuristics, Autotuner)
_active = Monkeypatches()  # never closed: fixes last as long as the process
_installed: set[tuple[str, ...]] = set()


def install_fixes(entries: Sequence[Entry], measure: Measure, on_stale: Callable[[str], object] | None) -> None:
    entries = [entry for entry in entries if (*entry.launch, entry.recipe.source) not in _installed]
    if not entries:
        return
    _guard_admissions()
    _installed.update((*entry.launch, entry.recipe.source) for entry in entries)
    names = {entry.recipe.kernel for entry in entries}

    def adopt(layer: Any) -> None:
        *wrappers, function = layers_of(layer)
        if isinstance(function, JITFunction) and function.__name__ in names and not is_guarded(function):
            file = os.path.basename(function.fn.__code__.co_filename)
            place = function.__name__, file, len(wrappers)
            if own := [e for e in entries if (e.recipe.kernel, e.recipe.file, e.recipe.layers) == place]:
                _divert(layer, own, measure, on_stale or warn)

    def created(initialise: Any, layer: Any, /, *arguments: Any, **keywords: Any) -> None:
        initialise(layer, *arguments, **keywords)
        adopt(layer)

    for kind in _KINDS:
        _active.wrap(kind, "__init__", created)
    # Not isinstance, which would wake lazy modules and proxies.
    for existing in [found for found in gc.get_objects() if issubclass(type(found), _KINDS)]:
        with contextlib.suppress(AttributeError):  # it is still being made
            adopt(existing)


@functools.cache
def _guard_admissions() -> None:
    _active.enter_context(compiler_shims.intercept(guard, is_guarded))


def _tell_of(entry: Entry) -> None:
    say(f"{entry.recipe.kernel} is launched with {entry.change}")


def _divert(layer: Any, entries: list[Entry], measure: Measure, on_stale: Callable[[str], object]) -> None:
    original = layer.run
    overrides: list[Override] | None = None

    def run(*arguments: Any, **keywords: Any) -> Any:
        nonlocal overrides
        if overrides is None:  # not before the first launch: there may be no GPU yet, and no kernel that this one calls
            overrides = _overrides(layer, _current(layer, entries, on_stale), measure)
        # An entry that was found for these very constexprs goes before one that only reaches them.
        for is_exact in (True, False):
            for override in overrides:
                try:
                    if override.matches(arguments, keywords, is_exact):
                        return override.launch(arguments, keywords)
                except OtherLaunchError:
                    continue
        for override in overrides:
            while override.admission.complaints:
                on_stale(override.admission.complaints.pop())
        return original(*arguments, **keywords)

    layer.run = heuristics.one_launch()(run) if heuristics.remember_answers(layer) else run


def _overrides(layer: Any, entries: list[Entry], measure: Measure) -> list[Override]:
    """A launch gets its own entry, or else the one with the largest tiles: a tiny launch's are slow for any other."""
    overrides = []
    for entry in sorted(entries, key=_share_of_tiles, reverse=True):
        overrides.append(Override(layer, entry, measure, _tell_of))
        others = (one.recipe for one in entries if one.recipe.original != entry.recipe.original)
        overrides[-1].admission.taken = tuple(one.original for one in others if one.reach == "kernel")
    return overrides


def _share_of_tiles(entry: Entry) -> float:
    tiles = entry.recipe.change.keys() - {"num_stages", "num_warps"}
    return math.prod(int(entry.recipe.change[name] or 0) / int(entry.recipe.was[name] or 1) for name in tiles)


def _current(layer: Any, entries: list[Entry], on_stale: Callable[[str], object]) -> list[Entry]:
    """A stale entry that is healed first loses nothing, since a heal serves any source, GPU and Triton."""
    arch, source = current_arch(), identity_of(layers_of(layer)[-1]).digest
    tell = (lambda _: None) if all(entry.heal_first for entry in entries) and arch.startswith("sm_") else on_stale
    return current_entries(entries, arch, "Triton", triton.__version__, source.startswith, tell)
