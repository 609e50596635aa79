"""Catches the overflow of a Helion kernel in the user's own process, on a real GPU."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from shmemdoctor.hooks.monkeypatches import Monkeypatches
from shmemdoctor.languages.helion import internals
from shmemdoctor.languages.triton.compat.launcher.watching import may_be_avoided
from shmemdoctor.source import sites

Rescue = Callable[..., tuple[Any] | None]


@dataclass
class Compiled:
    """Holds the config that the program's calls take, and its host function. A heal replaces both."""

    bound: Any
    config: Any
    host: Any


def watch(rescue_launch: Rescue, rescue_tuner: Rescue) -> None:
    def compile_config(original: Any, bound: Any, config: Any = None, **options: Any) -> Any:
        host, caller = original(bound, config, **options), next(sites.frames())
        # The autotuner must see its configs fail, so only the one that Helion or the program settles on is watched.
        is_helions = internals.is_in_helion(caller) and caller.f_code.co_name != "set_config"
        if is_helions or bound.settings.backend != "triton" or not internals.launcher_of(host):
            return host
        config = bound._require_implicit_config() if config is None else config
        return _guarded(Compiled(bound, config, host), rescue_launch)

    def autotune(original: Any, bound: Any, arguments: Any, *, force: bool = True, **options: Any) -> Any:
        try:
            return original(bound, arguments, force=force, **options)
        except Exception as error:
            listed = internals.failed_choices(error) or ([] if force else bound.kernel.configs)
            if bound.settings.backend != "triton" or not listed:
                raise
            if not (rescued := rescue_tuner(bound, bound.kernel.normalize_args(*arguments), error, listed)):
                raise
        return rescued[0]

    if not internals.obstacle():
        for name, wrapper in (("compile_config", compile_config), ("autotune", autotune)):
            Monkeypatches().wrap(internals.bound_kernel(), name, wrapper)


def _guarded(compiled: Compiled, rescue: Rescue) -> Callable[..., Any]:
    """The launch is healed where it is made, since the host code before it may have changed its arguments."""
    usual = internals.launcher_of(compiled.host)

    def launch(launcher: Any, arguments: tuple[Any, ...], /, *given: Any, **options: Any) -> Any:
        try:
            return launcher(*given, **options)
        except Exception as error:
            call = functools.partial(launcher, *given, **options)
            if not (may_be_avoided(error) and (rescued := rescue(compiled, arguments, call, error))):
                raise
        return rescued[0]

    @functools.wraps(compiled.host)
    def run(*arguments: Any, _launcher: Any = usual, **keywords: Any) -> Any:
        if not (keywords or torch.compiler.is_compiling()):
            _launcher = functools.partial(launch, _launcher, arguments)
        return compiled.host(*arguments, _launcher=_launcher, **keywords)

    return run
