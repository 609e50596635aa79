"""Gives each GPU one answer for each way in which a line launches a kernel. The report and the patch both use it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from shmemdoctor.model import Device, Launch


@dataclass(frozen=True)
class Answer:
    device: Device
    launch: Launch


def leaders(launches: Sequence[Launch]) -> list[Launch]:
    """Launches that differ only in their sizes share one setting in the source, so the largest that fails decides."""
    return [max(family, key=weight_of) for family in families(launches)]


def families(launches: Sequence[Launch]) -> list[list[Launch]]:
    alike: dict[str, list[Launch]] = {}
    for launch in launches:
        written = [config.setting for config in launch.configs]
        alike.setdefault(repr((launch.kernel, launch.site, launch.dtypes, launch.constants, written)), []).append(
            launch
        )
    return list(alike.values())


def weight_of(launch: Launch) -> tuple[bool, int]:
    return needs_change(launch), math.prod(launch.grid)


def needs_change(launch: Launch) -> bool:
    return launch.verdict in ("fails", "broken") and not (launch.ruling and launch.ruling.outcome == "ignored")
