"""Diverts the launches of the kernels that a fixes file names to their overrides. Other kernels are not touched."""

import contextlib
import functools
import gc
import math
import os
import threading
from collections import UserDict
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import triton
from triton.runtime.autotuner import Autotuner, Heuristics
from triton.runtime.jit import JITFunction

from shmemdoctor.languages.interface import Measure
from shmemdoctor.languages.stored_fixes import Conditions, StoredFixes
from shmemdoctor.languages.triton import compiler_shims
from shmemdoctor.languages.triton.compiler_shims import current_arch
from shmemdoctor.languages.triton.kernel_source import identity_of
from shmemdoctor.languages.triton.launcher_shims import OtherLaunchError, layers_of
from shmemdoctor.languages.triton.override import Override, guard, is_guarded
from shmemdoctor.store.fixes import DIGEST_LENGTH, EditEntry
from shmemdoctor.system.monkeypatches import Monkeypatches

_KINDS = (JITFunction, Heuristics, Autotuner)
_ABSENT = object()
_active = Monkeypatches()  # never closed: fixes last as long as the process
_installed: set[tuple[str, ...]] = set()


def install_fixes(fixes: StoredFixes, measure: Measure) -> None:
    """Diverts the kernels that exist now, and those that are defined later."""
    new = [entry for entry in fixes.entries if (*entry.key, entry.recipe.source) not in _installed]
    if not new:
        return
    guard_admissions()
    _installed.update((*entry.key, entry.recipe.source) for entry in new)
    fixes = replace(fixes, entries=new)
    names = {entry.recipe.kernel for entry in new}

    def adopt(layer: Any) -> None:
        *wrappers, function = layers_of(layer)
        if isinstance(function, JITFunction) and function.__name__ in names and not is_guarded(function):
            named = fixes.of_kernel(function.__name__, os.path.basename(function.fn.__code__.co_filename))
            if own := [entry for entry in named if entry.recipe.layers == len(wrappers)]:
                _divert(layer, replace(fixes, entries=own), measure)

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
def guard_admissions() -> None:
    _active.enter_context(compiler_shims.intercept(guard, is_guarded))


def _divert(layer: Any, fixes: StoredFixes, measure: Measure) -> None:
    original = layer.run
    overrides: list[Override] = []
    attempts: list[tuple[Override, bool]] | None = None

    def run(*arguments: Any, **keywords: Any) -> Any:
        nonlocal overrides, attempts
        if attempts is None:  # not before the first launch: there may be no GPU yet, and no kernel that this one calls
            overrides, spares = _overrides(layer, _current(layer, fixes), measure)
            attempts = [*_exact_first(overrides), *_exact_first(spares)]
        for override, is_exact in attempts:
            try:
                if override.matches(arguments, keywords, is_exact):
                    return override.launch(arguments, keywords)
            except OtherLaunchError:
                continue
        for override in overrides:
            while override.admission.complaints:
                fixes.warn(override.admission.complaints.pop())
        return original(*arguments, **keywords)

    layer.run = _one_launch()(run) if _remember_answers(layer) else run


def _exact_first(overrides: list[Override]) -> list[tuple[Override, bool]]:
    """An entry that was found for these very constexprs goes before one that only reaches them."""
    return [(override, is_exact) for is_exact in (True, False) for override in overrides]


def _overrides(layer: Any, entries: list[EditEntry], measure: Measure) -> tuple[list[Override], list[Override]]:
    """Returns an override for each entry, and spares that hold only an entry's tiles.

    A launch gets its own entry, or else the one with the largest tiles: a tiny launch's are slow for any other.
    """
    overrides, spares = [], []
    for entry in sorted(entries, key=_share_of_tiles, reverse=True):
        others = (one.recipe for one in entries if one.recipe.original != entry.recipe.original)
        taken = tuple(one.original for one in others if one.reach == "kernel")
        overrides.append(Override(layer, entry, measure, taken))
        # At another length the host may choose other stages or warps, with which the entry's tiles may fit as well.
        recipe, tiles = entry.recipe, _tiles_of(entry)
        if recipe.reach == "kernel" and tiles and tiles != list(recipe.change):
            change, was = ({name: values[name] for name in tiles} for values in (recipe.change, recipe.was))
            spare = replace(entry, recipe=replace(recipe, change=change, was=was))
            spares.append(Override(layer, spare, measure, taken))
    return overrides, spares


def _tiles_of(entry: EditEntry) -> list[str]:
    return [name for name in entry.recipe.change if name not in ("num_stages", "num_warps")]


def _share_of_tiles(entry: EditEntry) -> float:
    tiles = _tiles_of(entry)
    return math.prod(int(entry.recipe.change[name] or 0) / int(entry.recipe.was[name] or 1) for name in tiles)


def _current(layer: Any, fixes: StoredFixes) -> list[EditEntry]:
    source = identity_of(layers_of(layer)[-1]).digest[:DIGEST_LENGTH]
    now = Conditions(current_arch(), triton.__version__, source)
    if now.arch.startswith("sm_") and all(entry.heal_first for entry in fixes.entries):
        return now.holding(fixes.entries)  # a stale one is no loss, since its heal serves any source, GPU and Triton
    return fixes.current(fixes.entries, now)


class _Thread(threading.local):
    answers: list[tuple[object, dict[str, Any], Any]] | None = None
    """During a launch, this holds each heuristic that has run, what it has read, and its answer."""


_thread = _Thread()


class _WatchedArguments(UserDict[str, Any]):
    """Notes which arguments a heuristic reads."""

    def __init__(self, arguments: dict[str, Any]) -> None:
        self.data = arguments
        self.read: dict[str, Any] = {}

    def __contains__(self, name: Any) -> bool:
        self.read[name] = self.data.get(name, _ABSENT)
        return name in self.data

    def __getitem__(self, name: str) -> Any:
        self.read[name] = self.data.get(name, _ABSENT)
        return self.data[name]

    def copy(self) -> Any:
        return dict(self)


def _remember_answers(kernel: Any) -> bool:
    """Lets the kernel's heuristics run once for each launch, although an edit must ask them more often than that.

    A heuristic may draw a seed, or count. It is only asked again where a value that it has read is another.
    Returns whether the kernel has any heuristics.
    """
    layers = [layer for layer in layers_of(kernel) if isinstance(layer, Heuristics)]
    for layer in layers:
        layer.values = {name: functools.partial(_answer, heuristic) for name, heuristic in layer.values.items()}
    return bool(layers)


@contextlib.contextmanager
def _one_launch() -> Iterator[None]:
    before = _thread.answers
    _thread.answers = [] if before is None else before  # an inner layer of the kernel may have edits too
    try:
        yield
    finally:
        _thread.answers = before


def _answer(heuristic: Callable[[Any], Any], arguments: dict[str, Any]) -> Any:
    if _thread.answers is None:
        return heuristic(arguments)
    for asked, read, answer in _thread.answers:
        if asked is heuristic and all(_is_same(arguments.get(name, _ABSENT), value) for name, value in read.items()):
            return answer
    watched = _WatchedArguments(arguments)
    answer = heuristic(watched)
    _thread.answers.append((heuristic, watched.read, answer))
    return answer


def _is_same(one: Any, other: Any) -> bool:
    if type(one) in (int, bool, float, str):
        return type(one) is type(other) and one == other
    return one is other and not hasattr(one, "block_shape")  # a config's hook changes a descriptor in place
