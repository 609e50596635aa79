"""Heals a list of Helion's configs of which none fits. Any other launch of Helion's is healed as the Triton it is."""

import functools
import math
import sys
import traceback
from typing import Any

from shmemdoctor.healing import telling
from shmemdoctor.healing.healer import Healer, sparing, tell_started
from shmemdoctor.healing.kernels import is_the_programs
from shmemdoctor.healing.room import HEALED_CONFIGS
from shmemdoctor.system.monkeypatches import Monkeypatches

_IN_THIS_PROCESS = {"autotune_benchmark_subprocess": False, "autotune_precompile": None}


def install(patches: Monkeypatches, healer: Healer) -> None:
    bound_kernel = getattr(sys.modules.get("helion.runtime.kernel"), "BoundKernel", None)
    if hasattr(bound_kernel, "autotune"):
        patches.wrap(bound_kernel, "autotune", functools.partial(_autotune, healer))


def _autotune(healer: Healer, autotune: Any, bound: Any, arguments: Any, **options: Any) -> Any:
    try:
        return autotune(bound, arguments, **options)
    except Exception as error:
        search = _finite_search_in(error)
        if search is None or is_the_programs(error) or not healer.wants(bound.kernel.name, type(error).__name__):
            raise
        config = _best_healed(healer, bound, search)
        if config is None:
            raise
    bound.set_config(config)
    return config


def _finite_search_in(error: Exception) -> Any:
    kind = getattr(sys.modules.get("helion.autotuner.finite_search"), "FiniteSearch", ())
    owners = (frame.f_locals.get("self") for frame, _ in traceback.walk_tb(error.__traceback__))
    return next((owner for owner in owners if isinstance(owner, kind) and hasattr(owner, "configs")), None)


def _best_healed(healer: Healer, bound: Any, failed: Any) -> Any:
    """Helion's search runs again on the smallest configs, and still checks each one's result. It may find none."""
    few = sorted(failed.configs, key=lambda config: math.prod(config.get("block_sizes", ())))[:HEALED_CONFIGS]
    tell_started(bound.kernel.name, "has no config that works")
    with Monkeypatches() as patches, healer.insisting(bound.kernel.name), telling.afterwards():
        for name, value in _IN_THIS_PROCESS.items():
            if hasattr(bound.settings, name):
                patches.callback(setattr, bound.settings, name, getattr(bound.settings, name))
                setattr(bound.settings, name, value)
        with sparing(bound.kernel.name):
            return sys.modules["helion.autotuner.finite_search"].FiniteSearch(bound, failed.args, few).autotune()
    return None
