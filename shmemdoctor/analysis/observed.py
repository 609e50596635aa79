"""Sets a prediction beside what the hardware did."""

from dataclasses import replace

from shmemdoctor.model import Launch, Notice, Observation, Resource

_REPORT_IT = "please report this, with the output of `shmemdoctor env`"


def with_observation(launch: Launch, config: int, observation: Observation) -> tuple[Launch, Notice | None]:
    """`config` is the one that was loaded. Where the two differ, the launch never passes, and the notice says so."""
    if observation.loaded is None:
        return replace(launch, observed=observation), None
    fails = launch.verdict == "fails"
    required = launch.required if fails else launch.configs[config].shared
    predicted = not fails, required, launch.available
    agrees = (observation.loaded, observation.required, observation.available) == predicted
    observed = replace(launch, observed=replace(observation, predicted=required, agrees=agrees))
    if agrees:
        return observed, None
    message = (
        f"THE PREDICTION WAS WRONG: {launch.kernel} should have {'failed' if fails else 'loaded'} with {required} of "
        f"{launch.available}, and on the GPU it {'loaded' if observation.loaded else 'failed'} with "
        f"{observation.required} of {observation.available}"
    )
    notice = Notice("prediction-differs", message, launch.site, _REPORT_IT)
    if observation.loaded:
        return observed, notice
    others: tuple[Resource, ...] = ("tensor_memory", "threads")
    resource = next((name for name in others if name.replace("_", " ") in str(observation.error)), None)
    figures = replace(observed, required=observation.required, available=observation.available)
    return replace(figures, verdict="fails", resource=resource or "shared_memory"), notice


def with_outcome(launch: Launch, refusal: str | None) -> tuple[Launch, Notice | None]:
    """The launch was made as written. The driver has given no figures, and only this error if it refused."""
    fails = launch.verdict == "fails"
    observed = replace(launch, observed=Observation(not refusal, error=refusal, agrees=bool(refusal) == fails))
    if bool(refusal) == fails:
        return observed, None
    expected, seen = ("refused", "launched") if fails else ("launched", "refused")
    message = f"THE PREDICTION WAS WRONG: the driver should have {expected} {launch.kernel}, and {seen} it"
    notice = Notice("prediction-differs", message, launch.site, _REPORT_IT)
    return replace(observed, verdict="incomplete") if refusal else observed, notice
