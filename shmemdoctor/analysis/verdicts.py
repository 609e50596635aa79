"""Works out what a user would meet at a launch, given the footprint of each config."""

from collections.abc import Sequence
from dataclasses import replace

from shmemdoctor.analysis.dispatch import is_undecided, refusal_of
from shmemdoctor.analysis.limits import excess, fits
from shmemdoctor.model import Cause, Config, Device, Dispatch, Footprint, Launch, Notice, Problem, RunVerdict

NO_BINARY = Problem("fault", "no config was compiled to a binary")
_NOT_MEASURED = Problem("fault", "not every config was measured")
_UNKNOWN_CAPACITY = Problem("fault", "how many blocks of this cooperative grid the GPU holds at once is not known")
_ONE_CONFIG = Cause("one-config", "other configs would launch, but the autotuner does not catch this error")


def judge(
    launch: Launch,
    footprints: Sequence[Footprint],
    device: Device,
    dispatches: Sequence[Dispatch] = (),
    *,
    quick: bool = False,
) -> Launch:
    """Fills in `launch`, whose configs hold the settings, from the footprint and the dispatch of each config."""
    launch = _judge_loading(launch, footprints, device, quick=quick)
    pairs = list(zip(footprints, dispatches or [Dispatch()] * len(footprints), strict=True))
    refusals = [refusal_of(*pair, device) for pair in pairs]
    # Where no config has few enough threads, it is an overflow like any other, and has a fix.
    if launch.verdict in ("fits", "incomplete") and (first := next(filter(None, refusals), None)):
        configs = tuple(
            replace(config, fits=False, resource=refused.excess.resource) if refused else config
            for config, refused in zip(launch.configs, refusals, strict=True)
        )
        causes = (first.cause, *([_ONE_CONFIG] if any(config.fits for config in configs) else []))
        failed = replace(launch, verdict="fails", configs=configs, causes=causes, remedy=first.remedy, problem=None)
        return replace(failed, **vars(first.excess))
    if launch.verdict == "fits" and any(fits(pair[0], device) and is_undecided(*pair, device) for pair in pairs):
        return replace(launch, verdict="incomplete", problem=_UNKNOWN_CAPACITY)
    return launch


def _judge_loading(launch: Launch, footprints: Sequence[Footprint], device: Device, *, quick: bool) -> Launch:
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
    if any(footprint.measured == "binary" or footprint.is_conclusive for footprint in fitting):
        return replace(launch, verdict="fits", required=_largest(fitting))
    if fitting:
        return replace(launch, verdict="incomplete", problem=NO_BINARY)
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
