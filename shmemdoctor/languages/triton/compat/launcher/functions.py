"""Wraps a JIT function's launcher, and copies the function without its cache of compiled kernels."""

import copy
import functools
from collections import defaultdict
from collections.abc import Callable
from typing import Any

from triton.runtime.jit import JITFunction

from shmemdoctor.hooks.monkeypatches import Monkeypatches


def private_copy(function: Any) -> Any:
    """Returns the same kernel with an empty cache, and without the hooks that its author runs before each launch."""
    twin = copy.copy(function)
    vars(twin).pop("run", None)
    twin.pre_run_hooks = []
    _forget_kernels(twin)
    return twin


def _forget_kernels(function: Any) -> None:
    """The old cache is kept alive, since a kernel unloads itself when it is freed, and a fork must not do that."""
    if hasattr(function, "device_caches"):  # from 3.3
        function.old_caches, function.device_caches = function.device_caches, defaultdict(function.create_binder)
    else:
        function.old_caches, function.cache, function.binder = function.cache, defaultdict(dict), None
    if hasattr(function, "_make_launcher"):
        function.run = function._make_launcher()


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
        patches.wrap_with_subclasses(JITFunction, {"run": wrapper})
