"""Writes a changed config down as a recipe, and puts it in the place of the author's when Helion compiles that."""

import inspect
import os
from collections.abc import Callable, Sequence
from typing import Any

from shmemdoctor.languages.helion import configs, internals
from shmemdoctor.languages.triton.compiler_shims import current_arch
from shmemdoctor.languages.triton.launch import TritonLaunch
from shmemdoctor.model import Fix, Recipe
from shmemdoctor.store.fixes import Entry, digest_of
from shmemdoctor.store.staleness import current_entries, say, stale_text, warn
from shmemdoctor.system.monkeypatches import Monkeypatches
from shmemdoctor.tensors.arguments import tensors_of

_active = Monkeypatches()  # never closed: fixes last as long as the process


def source_of(kernel: Any) -> str:
    return digest_of(inspect.getsource(kernel.fn))


def layout_of(bound: Any) -> str:
    """Returns what Helion has specialized of the tensors. A size that it leaves open shows as `?`."""

    def known(sizes: Sequence[Any]) -> list[object]:
        return [size if type(size) is int else "?" for size in sizes]

    return str([(one.dtype, known(one.shape), known(one.stride())) for one in tensors_of(bound.fake_args)])


def recipe_for(bound: Any, code: str, changed_code: str, fix: Fix) -> Recipe:
    return Recipe(
        kernel=bound.kernel.name,
        file=_file_of(bound),
        source=source_of(bound.kernel),
        specialization=_specialization(bound, changed_code),
        original=_specialization(bound, code),
        layers=0,
        change={name: fix.setting[name] for name in fix.changed_from},
        was=fix.changed_from,
        language="helion",
    )


def install(entries: Sequence[Entry], on_stale: Callable[[str], object] | None) -> None:
    complain = on_stale or warn

    def compile_config(compile_: Any, bound: Any, config: Any = None, **keywords: Any) -> Any:
        own = [one for one in entries if (one.recipe.kernel, one.recipe.file) == (bound.kernel.name, _file_of(bound))]
        own = [one for one in own if not (one.heal_first and config is not None and _has_heal(bound, config))]
        if own and config is not None and (found := fixed(bound, config, _current(bound, own, complain), complain)):
            entry, config = found
            say(f"{bound.kernel.name} is launched with {entry.change}")
        return compile_(bound, config, **keywords)

    def follow(_: object) -> None:
        if obstacle := internals.obstacle():
            complain(f"the fixes for Helion's kernels are not applied, since {obstacle}")
        else:
            _active.wrap(internals.bound_kernel(), "compile_config", compile_config)

    internals.when_loaded(_active, follow)


def _has_heal(bound: Any, config: Any) -> bool:
    """Swap serves any of Helion's kernels on NVIDIA, and only its open search is not healed."""
    is_open_search = internals.is_running("autotune") and not bound.kernel.configs
    return current_arch().startswith("sm_") and not is_open_search


def _current(bound: Any, entries: list[Entry], complain: Callable[[str], object]) -> list[Entry]:
    arch, source = current_arch(), source_of(bound.kernel)
    return current_entries(entries, arch, "Helion", internals.version(), lambda stored: stored == source, complain)


def fixed(
    bound: Any, config: Any, entries: Sequence[Entry], complain: Callable[[str], object]
) -> tuple[Entry, Any] | None:
    """Returns the entry that was measured for this config, and the config that it makes of it."""
    setting = configs.setting_of(bound, config)
    if entries := [entry for entry in entries if entry.recipe.was.items() <= setting.items()]:
        original = _specialization(bound, bound.to_triton_code(config))
        for entry in (entry for entry in entries if entry.recipe.original == original):
            changed = configs.changed(bound, config, entry.recipe.change)
            if _specialization(bound, bound.to_triton_code(changed)) == entry.recipe.specialization:
                return entry, changed
            complain(stale_text(bound.kernel.name, "no longer gives the kernel that was measured"))
    return None


def _specialization(bound: Any, code: str) -> str:
    """The comments quote line numbers, and what follows the host function is only printed on request."""
    lines = code.partition("\ndef call():")[0].splitlines()
    kept = (line for line in lines if line.strip() and not line.lstrip().startswith("#"))
    return digest_of("\n".join((TritonLaunch.compiler, layout_of(bound), *kept)))


def _file_of(bound: Any) -> str:
    return str(os.path.basename(bound.kernel.fn.__code__.co_filename))
