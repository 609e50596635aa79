"""Lists the kernel languages. Each is a package whose `language.py` defines `LANGUAGE`, and is loaded on demand."""

import contextlib
import functools
import importlib
import pkgutil
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from shmemdoctor.hooks.monkeypatches import Monkeypatches

if TYPE_CHECKING:
    from shmemdoctor.languages.interface import Failure, Language

# A language that generates another's kernels comes after it, so that it is the first to see a launch.
NAMES = ("triton", "inductor", "helion", "tilelang", "cute")
SELF_TEST = Path(__file__).parent / "triton" / "self_test.py"


def load_all() -> "dict[str, Language]":
    return {name: importlib.import_module(f"{__name__}.{name}.language").LANGUAGE for name in NAMES}


def watch_failures(rescue: "Callable[[Callable[[], Failure]], tuple[Any] | None]") -> None:
    """Gives `rescue` a way to describe each launch that fails. A language is loaded only when that is used."""

    def rescue_as(kind: str, *facts: Any) -> tuple[Any] | None:
        return rescue(lambda: pkgutil.resolve_name(f"{__name__}.{kind}")(*facts))

    def watch_inductor(_: object) -> None:
        with contextlib.suppress(ImportError):  # this Python lacks what healing needs, as a failed launch will say
            generation = pkgutil.resolve_name(f"{__name__}.inductor.generation:GENERATION")
            generation.rescue = functools.partial(rescue_as, "inductor.fixes.failures:InductorFailure")
            generation.start()

    def watch_language(name: str, _: object) -> None:
        kinds = (f"{name}.failures:{kind}" for kind in ("LaunchFailure", "TunerFailure"))
        pkgutil.resolve_name(f"{__name__}.{name}.watching:watch")(*(functools.partial(rescue_as, one) for one in kinds))

    Monkeypatches().when_imported("tilelang", functools.partial(watch_language, "tilelang"))
    Monkeypatches().when_imported("helion.runtime", functools.partial(watch_language, "helion"))
    watching = importlib.import_module(f"{__name__}.triton.compat.launcher.watching")
    watching.watch(functools.partial(rescue_as, "triton.fixes.failures:TritonFailure"))
    Monkeypatches().when_imported("torch._inductor.compile_fx", watch_inductor)
