"""Wraps a JIT function's launcher, and copies the function without its cache of compiled kernels."""

import copy
import functools
from collections import defaultdict
from collections.abc import Callable
from typing import Any

from triton.runtime.jit import JITFunction

from shmemdoctor.hooks.monkeypatches import Monkeypatches
from shmemdoctor.languages.triton.compat.launcher.tuning import wrap_with_subclasses


def private_copy(function: Any) -> Any:
    """Returns the same kernel with an empty cache."""
    twin = copy.copy(function)
    vars(twin).pop("run", None)
    if hasattr(twin, "device_caches"):  # from 3.3
        twin.device_caches = defaultdict(twin.create_binder)
    else:
        twin.cache, twin.binder = defaultdict(dict), None
    if hasattr(twin, "_make_launcher"):
        twin.run = twin._make_launcher()
    return twin


def wrap_run(patches: Monkeypatches, wrapper: Callable[..., Any]) -> None:
    """Every launch goes to `wrapper(run, function, ...)`."""

    def make_wrapped(make: Any, function: Any) -> Any:
        launcher = make(function)
        return functools.partial(
            wrapper, lambda _, /, *arguments, **keywords: launcher(*arguments, **keywords), function
        )

    if hasattr(JITFunction, "_make_launcher"):  # 2.1 generates one for each kernel
        patches.wrap(JITFunction, "_make_launcher", make_wrapped)
    else:
        wrap_with_subclasses(patches, JITFunction, {"run": wrapper})
