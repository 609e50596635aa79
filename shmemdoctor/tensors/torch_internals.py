"""Reaches into the private parts of torch's compiler. Each is named as `module:attribute`."""

import functools
import gc
import importlib
import sys
import types
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from shmemdoctor.system.monkeypatches import Monkeypatches, lack_in

_OLDEST = "2.8.0a0"
_HOMES = ("torch._refs", "torch._prims", "torch._decomp", "torch._meta_registrations")
_HIDDEN_TWIN = "__dynamo_disable"


class TorchHooks(NamedTuple):
    """Lists private parts that are needed together, so that all are known to be there before any is patched."""

    wrapped: Mapping[str, Callable[..., Any]]
    replaced: Mapping[str, object]
    only_used: Sequence[str] = ()

    @property
    def names(self) -> list[str]:
        return [*self.wrapped, *self.replaced, *self.only_used]

    def apply(self, patches: Monkeypatches) -> None:
        for hook, wrapper in self.wrapped.items():
            patches.wrap(*_owner_and_name(hook), wrapper)
        for hook, value in self.replaced.items():
            patches.set(*_owner_and_name(hook), value)


def _owner_and_name(hook: str) -> tuple[object, str]:
    module, _, path = hook.partition(":")
    *owners, name = path.split(".")
    return functools.reduce(getattr, owners, importlib.import_module(module)), name


def obstacle_to(hooks: Iterable[str]) -> str | None:
    """Returns why these cannot be used with this torch, if they cannot."""
    return f"torch {torch.__version__} is older than 2.8" if torch.__version__ < _OLDEST else lack_of(hooks)


def lack_of(hooks: Iterable[str]) -> str | None:
    return lack_in(f"torch {torch.__version__}", hooks)


def run_without_dynamo() -> None:
    """Keeps torch from importing Dynamo, which takes seconds, merely to work out the shape of a skipped operator.

    Each of its rules makes a twin that is hidden from Dynamo at its first call. Until Dynamo is loaded, it needs none.
    """
    hide = getattr(torch, "_disable_dynamo", None)
    if hide is None or "torch._dynamo" in sys.modules:
        return
    wrappers = (one for one in gc.get_referrers(hide(lambda: None).__code__) if isinstance(one, types.FunctionType))
    wrapped = [cell.cell_contents for wrapper in wrappers for cell in wrapper.__closure__ or ()]
    kernels = [one for one in wrapped if isinstance(one, types.FunctionType) and str(one.__module__).startswith(_HOMES)]
    patches = Monkeypatches()
    for kernel in kernels:
        patches.set(kernel, _HIDDEN_TWIN, kernel)
    Monkeypatches().when_imported("torch._dynamo", lambda _: patches.close())
