"""Builds the heal that `run` would make of a launch, with the code that `run` uses."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from shmemdoctor.examination.measuring import Measurer
from shmemdoctor.healing.room import Oversized, most_promising
from shmemdoctor.languages.interface import CapturedLaunch
from shmemdoctor.model import Choice, Config, Footprint, Heal, Launch
from shmemdoctor.model.footprint import LAUNCH_OPTIONS
from shmemdoctor.model.heal import HEALABLE


class Healed(NamedTuple):
    footprints: list[Footprint]
    """These are the launch's own, with the heal's in place of each config that it has healed."""
    heal: Heal | None = None
    reason: str | None = None
    """This is why there is none, if one was tried."""


def heal_of(
    launch: Launch, captured: CapturedLaunch, footprints: Sequence[Footprint], measurer: Measurer, prefer: Choice | None
) -> Healed:
    is_broken = launch.verdict == "broken"
    footprints, heals, reasons = list(footprints), [], []
    for config in _broken(launch) if is_broken else _oversized(launch):
        if (compilation := captured.healing(config, prefer, is_broken=is_broken)) is None:
            break
        found = measurer.measure_one(compilation, "binary")
        if found.heal:
            footprints[config] = found
            heals.append(replace(found.heal, config=config))
        else:
            reasons.append(_reason_in(found))
        if heals and not is_broken:  # the autotuner needs one config that fits, but none that is broken
            return Healed(footprints, heals[0])
    return Healed(footprints, None, reasons[0]) if reasons else Healed(footprints, next(iter(heals), None))


def _oversized(launch: Launch) -> list[int]:
    if launch.verdict != "fails" or launch.resource not in HEALABLE:
        return []
    indices = [index for index, config in enumerate(launch.configs) if config.resource in HEALABLE]
    return [indices[place] for place in most_promising([_described(launch.configs[index]) for index in indices])]


def _described(config: Config) -> Oversized:
    tiles = {name: value for name, value in config.setting.items() if name not in LAUNCH_OPTIONS}
    return Oversized(config.shared or 0, int(config.setting.get("num_warps") or 0), repr(tiles))


def _broken(launch: Launch) -> list[int]:
    """A compiler that aborts ends the program before any heal, and fewer stages mend no error in the kernel's code."""
    problems = {index: config.problem for index, config in enumerate(launch.configs) if config.problem}
    fatal = {index: problem for index, problem in problems.items() if problem.kind != "rejected"}
    deciding = fatal or dict(list(problems.items())[:1])  # an autotuner that has skipped them all launches the first
    is_hopeless = any(one.kind == "crash" or one.stage in (None, "frontend", "ttir") for one in deciding.values())
    return [] if is_hopeless else list(deciding)


def _reason_in(found: Footprint) -> str:
    if found.problem:
        return f"building it ended early ({found.problem.message.partition(chr(10))[0]})"
    return found.unhealed or "the compiler gave no answer"
