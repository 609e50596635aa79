"""Probes for the private parts of torch that following `torch.compile` needs. Each is named as `module:attribute`."""

from collections.abc import Iterable

import torch

from shmemdoctor.hooks.probing import lack_in

_OLDEST = "2.8.0a0"


def obstacle_to(hooks: Iterable[str]) -> str | None:
    """Returns why these cannot be used with this torch, if they cannot."""
    return f"torch {torch.__version__} is older than 2.8" if torch.__version__ < _OLDEST else lack_of(hooks)


def lack_of(hooks: Iterable[str]) -> str | None:
    return lack_in(f"torch {torch.__version__}", hooks)
