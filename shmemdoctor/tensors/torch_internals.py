"""Probes for the private parts of torch that following `torch.compile` needs. Each is named as `module:attribute`.

Keeps torch from importing Dynamo, which takes seconds, merely to work out the shape of a skipped operator.
"""

import gc
import sys
import types
from collections.abc import Iterable

import torch

from shmemdoctor.system.monkeypatches import Monkeypatches, lack_in

_OLDEST = "2.8.0a0"


def obstacle_to(hooks: Iterable[str]) -> str | None:
    """Returns why these cannot be used with this torch, if they cannot."""
    return f"torch {torch.__version__} is older than 2.8" if torch.__version__ < _OLDEST else lack_of(hooks)


def lack_of(hooks: Iterable[str]) -> str | None:
    return lack_in(f"torch {torch.__version__}", hooks)


_HOMES = ("torch._refs", "torch._prims", "torch._decomp", "torch._meta_registrations")
_HIDDEN_TWIN = "__dynamo_disable"


def run_without_dynamo() -> None:
    """Each kernel makes a twin that is hidden from Dynamo at its first call. Until Dynamo is loaded, it needs none."""
    if "torch._dynamo" in sys.modules or not (hide := getattr(torch, "_disable_dynamo", None)):
        return
    wrappers = (one for one in gc.get_referrers(hide(lambda: None).__code__) if isinstance(one, types.FunctionType))
    wrapped = [cell.cell_contents for wrapper in wrappers for cell in wrapper.__closure__ or ()]
    kernels = [one for one in wrapped if isinstance(one, types.FunctionType) and str(one.__module__).startswith(_HOMES)]
    patches = Monkeypatches()
    for kernel in kernels:
        patches.set(kernel, _HIDDEN_TWIN, kernel)
    Monkeypatches().when_imported("torch._dynamo", lambda _: patches.close())
