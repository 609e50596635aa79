"""Holds what the drivers share: the lines in which they tell how far they came."""

from typing import NoReturn


def _tell(label: str, text: object) -> None:
    # It starts a line of its own, since a progress bar may have left one unfinished.
    print(f"\n{label}: {' '.join(str(text).split())}", flush=True)


def covered(step: str) -> None:
    _tell("covered", step)


def skipped(step_and_reason: str) -> None:
    _tell("skipped", step_and_reason)


def widened(step_and_reason: str) -> None:
    _tell("widened", step_and_reason)


def assumed(variable: str) -> None:
    _tell("assumed", variable)


def unknown(reason: object) -> None:
    _tell("unknown", reason)


def refuse(reason: object) -> NoReturn:
    _tell("refused", reason)
    raise SystemExit(1)
