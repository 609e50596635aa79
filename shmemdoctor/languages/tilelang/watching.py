"""Catches the overflow of a TileLang kernel in the user's own process, on a real GPU."""

import functools
from collections.abc import Callable
from typing import Any

from shmemdoctor.hooks.monkeypatches import Monkeypatches
from shmemdoctor.languages.tilelang import internals
from shmemdoctor.languages.tilelang.factories import following

Rescue = Callable[..., tuple[Any] | None]


def watch(rescue_launch: Rescue, rescue_tuner: Rescue) -> None:
    def call(original: Any, kernel: Any, /, *arguments: Any, **keywords: Any) -> Any:
        try:
            return original(kernel, *arguments, **keywords)
        except Exception as error:
            is_overflow = internals.OVERFLOW in str(error) and following.call_of(kernel) and not keywords
            if not (is_overflow and (rescued := rescue_launch(kernel, arguments, error))):
                raise
        return rescued[0]

    def tune(original: Any, tuner: Any, /, *arguments: Any, **keywords: Any) -> Any:
        run = functools.partial(original, tuner, *arguments, **keywords)
        try:
            return run()
        except RuntimeError as error:
            if not (str(error) == internals.NO_CONFIG and (rescued := rescue_tuner(tuner, run, error))):
                raise
        return rescued[0]

    if internals.has_hooks():
        following.follow()
        Monkeypatches().wrap(internals.package().JITKernel, "__call__", call)
        Monkeypatches().wrap(internals.package().autotuner.AutoTuner, "run", tune)
