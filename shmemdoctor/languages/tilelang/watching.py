"""Catches the overflow of a TileLang kernel in the user's own process, on a real GPU."""

from collections.abc import Callable
from typing import Any

from shmemdoctor.hooks.monkeypatches import Monkeypatches
from shmemdoctor.languages.tilelang import factories, internals


def watch(rescue: Callable[[Any, tuple[Any, ...], Exception], tuple[Any] | None]) -> None:
    def call(original: Any, kernel: Any, /, *arguments: Any, **keywords: Any) -> Any:
        try:
            return original(kernel, *arguments, **keywords)
        except Exception as error:
            is_overflow = internals.OVERFLOW in str(error) and factories.call_of(kernel) and not keywords
            if not (is_overflow and (rescued := rescue(kernel, arguments, error))):
                raise
        return rescued[0]

    if internals.has_hooks():
        factories.follow()
        Monkeypatches().wrap(internals.package().JITKernel, "__call__", call)
