"""Reaches into the private parts of Helion, which differ between its releases."""

import functools
import os
import pkgutil
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from shmemdoctor.source import sites
from shmemdoctor.system.monkeypatches import Monkeypatches, lack_in

KNOWN_TO_WORK = "1.0.0, 1.4.0, 1.5.1 and 1.6.1"
_BOUND = "helion.runtime.kernel:BoundKernel"
_CONFIG = "helion.runtime.config:Config"
_FINITE_SEARCH = "helion.autotuner:FiniteSearch"
_METHODS = ("compile_config", "to_triton_code", "autotune", "set_config", "ensure_config_exists", "config_spec")
_CLASSIFY = "helion.autotuner.logger:classify_triton_exception"
_HOOKS = (
    f"{_CONFIG}.from_dict",
    *(f"{_BOUND}.{name}" for name in (*_METHODS, "_require_implicit_config")),
    _CLASSIFY,
    "helion.autotuner.config_spec:ConfigSpec.create_config_generation",
)
_SEEDS = "helion.autotuner.base_search:normalize_autotune_seed_configs"
_ATTEMPTS = "helion.autotuner.benchmark_provider:_MAX_REFERENCE_BASELINE_ATTEMPTS"


@functools.cache
def version() -> str:
    import importlib.metadata  # slow to load, and this module is loaded on every run

    try:
        return importlib.metadata.version("helion")
    except importlib.metadata.PackageNotFoundError:
        return "of unknown version"


def obstacle() -> str | None:
    return lack_in(f"Helion {version()}", _HOOKS)


def bound_kernel() -> Any:
    """Returns the class that stands for a kernel with one specialization of its arguments."""
    return pkgutil.resolve_name(_BOUND)


def config_class() -> Any:
    return pkgutil.resolve_name(_CONFIG)


def when_loaded(patches: Monkeypatches, action: Callable[[object], None]) -> None:
    """A process joins this tool as it imports torch or Triton, which may be in the middle of importing Helion."""
    is_loading = getattr(getattr(sys.modules.get("helion"), "__spec__", None), "_initializing", False)
    patches.when_imported("helion.runtime" if is_loading else "helion", action)


def users_line(shown: sites.Sites) -> str:
    return shown.of(sites.user_frame("helion"))


def is_running(*functions: str) -> bool:
    """Tells whether one of Helion's functions with these names is on the stack."""
    running = (frame for frame in sites.frames() if frame.f_code.co_name in functions)
    return any(str(frame.f_globals.get("__name__", "")).startswith("helion.") for frame in running)


def own_choices(bound: Any, arguments: tuple[Any, ...], options: dict[str, Any]) -> list[Any] | None:
    """Returns what the program's own autotuner or its stored heuristic chooses from.

    That is None for an open search of Helion's, and empty for a search of the program's, which may choose anything.
    """
    settings, find = bound.settings, pkgutil.resolve_name
    is_usual = settings.autotuner_fn is find("helion.runtime.settings:default_autotuner_fn")
    is_open = is_usual and os.environ.get("HELION_AUTOTUNER") != "FiniteSearch"
    if is_open and settings.autotune_cache != "AOTAutotuneCache":
        return None
    tuner = settings.autotuner_fn(bound, arguments, **options)
    if type(tuner).__name__ == "AOTAutotuneCache" and tuner.mode not in ("collect", "measure"):
        return [tuner.get()]
    search = getattr(tuner, "autotuner", tuner)  # which a cache wraps
    if not isinstance(search, find("helion.autotuner.base_search:BaseSearch")):
        return [tuner.autotune()]
    if not type(search).__module__.startswith("helion."):
        return []
    return list(search.configs) if isinstance(search, find(_FINITE_SEARCH)) else None


def reference_configs(bound: Any) -> Iterator[Any]:
    """Yields the ever smaller configs that the autotuner tries for its expected result, before it gives up."""
    if not hasattr(bound.config_spec, "autotune_reference_config"):  # before 1.5 there is one attempt
        yield bound.config_spec.default_config()
        return
    config = bound.config_spec.autotune_reference_config()
    for _ in range(pkgutil.resolve_name(_ATTEMPTS)):
        yield config
        config = bound.config_spec.shrink_block_sizes_once(config)
        if config is None:
            return


def first_configs(bound: Any) -> Iterator[Any]:
    """Yields the configs that every open search starts from, with the program's overrides. The rest are random."""
    overrides = bound.settings.autotune_config_overrides or None
    generation = bound.config_spec.create_config_generation(overrides=overrides)
    yield generation.unflatten(generation.default_flat())
    if hasattr(generation, "user_seed_flat_config_pairs"):  # 1.0 has no seeds
        own = generation.user_seed_flat_config_pairs(pkgutil.resolve_name(_SEEDS)(bound.settings))
        yield from (config for _, config in (*own, *generation.seed_flat_config_pairs()))


def filtered(bound: Any, configs: Iterable[Any]) -> Iterator[Any]:
    """Applies the program's filter, which may drop a config, or put another in its place."""
    choose = getattr(bound.settings, "autotune_config_filter", None)  # 1.0 has none
    chosen = map(choose, configs) if choose else configs
    return (config for config in chosen if config is not None)


def is_skipped(error: str) -> bool:
    """Tells whether the autotuner goes on after a config's error, which is given as its type and its text."""
    is_known_type = error.startswith(("OutOfResources", "PTXASError"))
    return is_known_type or bool(pkgutil.resolve_name(_CLASSIFY)(RuntimeError(error)) != "raise")


def is_fused_after_tuning(bound: Any) -> bool:
    modules = (str(frame.f_globals.get("__name__")) for frame in sites.frames())
    is_in_inductor = any(name.startswith("helion._compiler._inductor") for name in modules)
    return is_in_inductor and bool(getattr(bound.settings, "torch_compile_fusion", False))
