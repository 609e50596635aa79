"""Replaces a launch's estimates of speed by times on the GPU, in the process that holds its tensors."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from shmemdoctor.analysis.speed.recommending import with_recommendation, with_times
from shmemdoctor.languages.interface import Effects
from shmemdoctor.model import Choice, Fix, Launch
from shmemdoctor.tensors.timing import Launcher, UntimedError, card_name, release_memory, time_rivals

LauncherOf = Callable[[Fix, Callable[[Any], Any]], Launcher | None]
"""Returns what makes the launch with a fix, on tensors that are passed through the function."""


def timed(launch: Launch, effects: Effects | None, launcher_of: LauncherOf, prefer: Choice | None) -> Launch:
    if not (launch.shortlist and launch.closest):
        return launch
    if effects is None or effects.follows_addresses:
        return replace(launch, untimed="it may write beyond its arguments, which cannot be copied")
    closest = launch.closest.setting
    fixes = sorted(launch.shortlist, key=lambda fix: fix.setting != closest)  # the others are compared with the first
    try:
        times = time_rivals(effects.arguments, effects.written, lambda copy: [launcher_of(fix, copy) for fix in fixes])
    except UntimedError as error:
        return replace(launch, untimed=str(error))
    except Exception as error:  # the program can still go on with the setting that is nearest to its own
        launch = replace(launch, fastest=None, shortlist=(), untimed=f"that failed with {error!r:.200}")
        return with_recommendation(launch, prefer)
    finally:
        release_memory()
    return with_times(launch, list(zip(fixes, times, strict=True)), card_name(), prefer)
