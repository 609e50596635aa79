"""Works out what a user would meet at a launch, given the footprint of each config."""

from collections.abc import Sequence
from dataclasses import replace

from shmemdoctor.analysis.limits import excess, fits
from shmemdoctor.model import Config, Device, Footprint, Launch, Notice, Problem, RunVerdict

_NOT_MEASURED = Problem("fault", "not every config was measured")


def judge(launch: Launch, footprints: Sequence[Footprint], device: Device, *, quick: bool = False) -> Launch:
    """Fill in `launch`, whose configs hold the settings, from one footprint per config."""
    configs = tuple(
        _measured(config, footprint, device) for config, footprint in zip(launch.configs, footprints, strict=True)
    )
    launch = replace(launch, configs=configs, available=device.shared_memory, problem=None)
    problems = [footprint.problem for footprint in footprints if footprint.problem]
    fitting = [footprint for footprint in footprints if fits(footprint, device)]
    excesses = [found for footprint in footprints if (found := excess(footprint, device))]

    if fatal := next((problem for problem in problems if problem.kind in ("error", "crash")), None):
        return replace(launch, verdict="broken", problem=fatal)
    if fitting and quick:
        return replace(launch, verdict="fits", required=_largest(fitting))
    if unanswered := next((problem for problem in problems if not problem.is_final), None):
        return replace(launch, verdict="incomplete", problem=unanswered)
    if any(config.fits is None for config in configs):
        return replace(launch, verdict="incomplete", problem=_NOT_MEASURED)
    if any(footprint.measured == "binary" for footprint in fitting):
        return replace(launch, verdict="fits", required=_largest(fitting))
    if fitting:
        return replace(launch, verdict="incomplete", problem=Problem("fault", "no config was compiled to a binary"))
    if excesses:
        first = excesses[0]
        return replace(
            launch, verdict="fails", resource=first.resource, required=first.required, available=first.available
        )
    # The autotuner swallowed an error for every config, and meets the first one again when it launches.
    return replace(launch, verdict="broken", problem=problems[0])


def run_verdict(launches: Sequence[Launch], gaps: Sequence[Notice]) -> RunVerdict:
    verdicts = {launch.verdict for launch in launches}
    if "broken" in verdicts:
        return "broken"
    if "fails" in verdicts:
        return "fails"
    return "incomplete" if gaps or verdicts != {"fits"} else "fits"


def _measured(config: Config, footprint: Footprint, device: Device) -> Config:
    problem, passed = footprint.problem, excess(footprint, device)
    known = problem.is_final if problem else footprint.shared is not None
    return Config(
        setting=config.setting,
        shared=footprint.shared,
        fits=fits(footprint, device) if known else None,
        measured=footprint.measured,
        tensor_memory=footprint.tensor_memory,
        threads=footprint.threads,
        resource=passed.resource if passed else None,
        problem=problem,
    )


def _largest(footprints: Sequence[Footprint]) -> int:
    return max(footprint.shared or 0 for footprint in footprints)
