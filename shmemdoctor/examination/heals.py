"""Finds the heal of a launch that fails."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from shmemdoctor.analysis.verdicts import excess, refusal_of, why_less_shared
from shmemdoctor.examination.examination import Examination
from shmemdoctor.healing.room import Oversized, most_promising
from shmemdoctor.languages import abilities_for
from shmemdoctor.model import Config, Device, Dispatch, Footprint, Heal, Launch, Resource
from shmemdoctor.model.footprint import HEALABLE, LAUNCH_OPTIONS
from shmemdoctor.system import debug


class Healed(NamedTuple):
    footprints: list[Footprint]
    """These are the launch's own, with the heal's in place of each config that it has healed."""
    heal: Heal | None = None
    reason: str | None = None
    """This is why there is none, if one was tried."""


def add_heal(exam: Examination) -> None:
    healed = heal_of(exam, exam.launch)
    exam.publish(heal=healed.heal, unhealed=healed.reason)
    if healed.heal:
        exam.uses_tensor_cores = healed.footprints[healed.heal.config].uses_tensor_cores


def heal_of(exam: Examination, launch: Launch) -> Healed:
    """Builds the heal that `run` would make of a launch, with the code that `run` uses."""
    is_broken, device, dispatches = launch.verdict == "broken", exam.context.device, exam.captured.dispatches()
    footprints, heals, reasons = list(exam.footprints), [], []
    # An autotuner needs one config that fits, but none that is broken or that the driver refuses.
    needs_all = is_broken or _is_refused_at_launch(launch)
    configs = _broken(launch) if is_broken else _failing(launch, footprints, dispatches, device)
    for batch in [configs] if needs_all else [[config] for config in configs]:
        wanted = (exam.captured.healing(config, exam.context.options.prefer, is_broken=is_broken) for config in batch)
        compilations = [compilation for compilation in wanted if compilation]
        if len(compilations) < len(batch):
            break
        for config, found in zip(batch, exam.measurer.measure(compilations, "binary"), strict=True):
            reason = _reason_in(found, dispatches[config], device)
            if reason:
                reasons.append(reason)
            elif found.heal:
                footprints[config] = found
                heals.append(replace(found.heal, config=config))
            outcome = f"has no heal: {reason}" if reason else f"is healed to {found.shared} B"
            debug.log("search", f"{launch.kernel} {launch.configs[config].setting} {outcome}")
        if heals and not (needs_all and reasons):
            return Healed(footprints, heals[0])
    return Healed(footprints, None, next(iter(reasons), None))


def has_healable_limit(launch: Launch) -> bool:
    return launch.resource in _healable_in(launch)


def _healable_in(launch: Launch) -> set[Resource | None]:
    abilities = abilities_for(launch)
    has_heal: dict[Resource, object] = {
        "shared_memory": True,
        "tensor_memory": abilities.heals_tensor_memory,
        "grid": abilities.folds_grids_on,
        "threads": abilities.caps_registers_on,
    }
    return {resource for resource, has_one in has_heal.items() if has_one}


def _is_refused_at_launch(launch: Launch) -> bool:
    """A language with no search has a `remedy` for an overflow too."""
    return launch.is_refused and launch.resource not in HEALABLE


def _failing(launch: Launch, footprints: list[Footprint], dispatches: Sequence[Dispatch], device: Device) -> list[int]:
    """Returns the configs to heal: all that the driver refuses, or else the best of those that do not load."""
    if launch.verdict != "fails" or not has_healable_limit(launch):
        return []
    if _is_refused_at_launch(launch):
        return [
            index for index, pair in enumerate(zip(footprints, dispatches, strict=True)) if refusal_of(*pair, device)
        ]
    indices = [index for index, config in enumerate(launch.configs) if config.resource in _healable_in(launch)]
    # `run` heals only against the GPU's own limit, and never sees a kernel that a lower one has stopped.
    indices = [index for index in indices if not why_less_shared(footprints[index], device)]
    return [indices[place] for place in most_promising([_described(launch.configs[index]) for index in indices])]


def _described(config: Config) -> Oversized:
    tiles = {name: value for name, value in config.setting.items() if name not in LAUNCH_OPTIONS}
    return Oversized(config.shared or 0, int(config.setting.get("num_warps") or 0), repr(tiles))


def _broken(launch: Launch) -> list[int]:
    """Returns the configs to heal. A compiler that aborts ends the program first, and no heal mends a kernel's code."""
    problems = {index: config.problem for index, config in enumerate(launch.configs) if config.problem}
    fatal = {index: problem for index, problem in problems.items() if problem.kind != "rejected"}
    deciding = fatal or dict(list(problems.items())[:1])  # an autotuner that has skipped them all launches the first
    is_hopeless = any(one.kind == "crash" or one.stage in (None, "frontend", "ttir") for one in deciding.values())
    return [] if is_hopeless or launch.remedy else list(deciding)


def _reason_in(found: Footprint, dispatch: Dispatch, device: Device) -> str | None:
    """Says why this is no heal, if it is none. A heal must load, and pass the driver too."""
    if found.problem:
        return f"building it ended early ({found.problem.headline})"
    if not found.heal:
        return found.unhealed or "the compiler gave no answer"
    if passed := excess(found, device):
        return f"its new binary still needs too much ({passed.resource.replace('_', ' ')}: {passed.required})"
    refusal = refusal_of(found, dispatch, device)
    return refusal.cause.message if refusal else None
