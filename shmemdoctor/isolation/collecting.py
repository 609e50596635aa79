"""Spares a program's imports the collector of cycles, which takes a fifth of their time and finds nothing."""

import gc

_USUAL = gc.get_threshold()
_RARE = (50_000, *_USUAL[1:])


def collect_rarely() -> None:
    gc.set_threshold(*_RARE)


def collect_as_usual() -> None:
    """A program that has chosen its own thresholds keeps them."""
    if gc.get_threshold() == _RARE:
        gc.set_threshold(*_USUAL)
