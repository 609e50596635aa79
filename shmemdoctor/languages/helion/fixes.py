"""Writes a changed config down as a recipe, and puts it in the place of the author's when Helion compiles that."""

import inspect
import os
from collections.abc import Sequence
from typing import Any

from shmemdoctor.healing.telling import Message
from shmemdoctor.languages.helion import configs, internals
from shmemdoctor.languages.stored_fixes import Conditions, StoredFixes, tell_of_use
from shmemdoctor.languages.triton.compiler_shims import current_arch
from shmemdoctor.languages.triton.launch import TritonLaunch
from shmemdoctor.model import Fix, Recipe
from shmemdoctor.store.fixes import EditEntry, digest_of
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


def install(fixes: StoredFixes) -> None:
    def compile_config(compile_: Any, bound: Any, config: Any = None, **keywords: Any) -> Any:
        if config is not None:
            config = _fixed(bound, config, fixes)
        return compile_(bound, config, **keywords)

    def follow(_: object) -> None:
        if obstacle := internals.obstacle():
            fixes.warn(Message.NO_HELION_FIXES.text(obstacle=obstacle))
        else:
            _active.wrap(internals.bound_kernel(), "compile_config", compile_config)

    internals.when_loaded(_active, follow)


def _has_heal(bound: Any) -> bool:
    """Swap serves any of Helion's kernels on NVIDIA, and only its open search is not healed."""
    is_open_search = internals.is_running("autotune") and not bound.kernel.configs
    return current_arch().startswith("sm_") and not is_open_search


def _current(bound: Any, fixes: StoredFixes) -> list[EditEntry]:
    named = fixes.of_kernel(bound.kernel.name, _file_of(bound))
    needed = [entry for entry in named if not (entry.heal_first and _has_heal(bound))]
    if not needed:
        return []
    return fixes.current(needed, Conditions(current_arch(), internals.version(), source_of(bound.kernel)))


def _fixed(bound: Any, config: Any, fixes: StoredFixes) -> Any:
    """Returns the config as the entry that was measured for it changes it, or as it is if there is none."""
    entries = _current(bound, fixes)
    setting = configs.setting_of(bound, config) if entries else {}
    alike = [entry for entry in entries if entry.recipe.was.items() <= setting.items()]
    if not alike:
        return config
    original = _specialization(bound, bound.to_triton_code(config))
    for entry in (entry for entry in alike if entry.recipe.original == original):
        changed = configs.changed(bound, config, entry.recipe.change)
        if _specialization(bound, bound.to_triton_code(changed)) == entry.recipe.specialization:
            tell_of_use(entry)
            return changed
        reason = "no longer gives the kernel that was measured"
        fixes.warn(Message.STALE_FIX.text(kernel=bound.kernel.name, reason=reason))
    return config


def _specialization(bound: Any, code: str) -> str:
    """The comments quote line numbers, and what follows the host function is only printed on request."""
    lines = code.partition("\ndef call():")[0].splitlines()
    kept = (line for line in lines if line.strip() and not line.lstrip().startswith("#"))
    return digest_of("\n".join((TritonLaunch.compiler, layout_of(bound), *kept)))


def _file_of(bound: Any) -> str:
    return str(os.path.basename(bound.kernel.fn.__code__.co_filename))
