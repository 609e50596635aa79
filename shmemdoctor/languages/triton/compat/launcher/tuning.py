"""Reaches into the autotuner's private parts."""

import copy
from collections.abc import Callable, Iterator
from typing import Any

import triton
from triton.runtime.autotuner import Autotuner

from shmemdoctor.hooks.monkeypatches import Monkeypatches

OPTIONS = ("num_warps", "num_stages", "num_ctas", "maxnreg")


def wrap_with_subclasses(patches: Monkeypatches, base: type, wrappers: dict[str, Callable[..., Any]]) -> None:
    """Wraps the methods in `base` and in every subclass that overrides them, now or later."""

    def wrap(kind: type) -> None:
        for name, wrapper in wrappers.items():
            if name in vars(kind) or (kind is base and hasattr(base, name)):
                patches.wrap(kind, name, wrapper)

    def on_subclass(kind: Any, /, **keywords: Any) -> None:
        super(base, kind).__init_subclass__(**keywords)  # type: ignore[arg-type]
        wrap(kind)

    for kind in dict.fromkeys(_family(base)):
        wrap(kind)
    patches.set(base, "__init_subclass__", classmethod(on_subclass))


def _family(kind: Any) -> Iterator[type]:
    yield kind
    for child in kind.__subclasses__():
        yield from _family(child)


def changed_config(base: Any, change: dict[str, Any]) -> Any:
    if not change:
        return base
    config = copy.copy(base)
    config.kwargs = {name: change.get(name, value) for name, value in base.kwargs.items()}
    vars(config).update({name: value for name, value in change.items() if name in OPTIONS})
    return config


def early_prune(
    tuner: Autotuner, configs: list[Any], positional: dict[str, Any], keywords: dict[str, Any]
) -> list[Any]:
    """The author's function is given the keywords only from 3.0."""
    takes_keywords = hasattr(triton.Config, "all_kwargs")
    return list(tuner.early_config_prune(configs, positional, **(keywords if takes_keywords else {})))


def key_names(tuner: Autotuner) -> list[str]:
    if hasattr(tuner, "key_idx"):  # before 3.2
        return [tuner.arg_names[index] for index in tuner.key_idx]
    return list(tuner.keys)


def tuning_key(tuner: Autotuner, named: dict[str, Any]) -> str:
    """Launches with equal keys are served by one cached winner."""
    values = [named[name] for name in key_names(tuner) if name in named]
    dtypes = [named[name].dtype for name in tuner.arg_names if hasattr(named.get(name), "dtype")]
    return repr([id(tuner), [id(value) if hasattr(value, "data_ptr") else value for value in values], dtypes])
