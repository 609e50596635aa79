"""Makes the extra measurements from which the causes of a failure are derived."""

from collections.abc import Sequence

from shmemdoctor.analysis.causes import Observations, Step
from shmemdoctor.analysis.limits import fits
from shmemdoctor.analysis.search import Search
from shmemdoctor.analysis.space import Space
from shmemdoctor.examination.context import Context
from shmemdoctor.examination.measuring import Measurer
from shmemdoctor.languages.interface import CapturedLaunch, Compilation
from shmemdoctor.model import Footprint


def observe(
    captured: CapturedLaunch,
    space: Space,
    search: Search,
    measurer: Measurer,
    footprints: Sequence[Footprint],
    first: int,
) -> Observations:
    """`first` is the config whose need the error prints."""

    def need(compilation: Compilation | None) -> int | None:
        return measurer.measure_one(compilation, "allocation").shared if compilation else None

    candidates = [step for name in space.knobs if (step := space.step_down(first, name))]
    steps = tuple(
        Step(name, space.knobs[name].kind, int(space.bases[first][name] or 0), value, found.shared)
        for candidate, found in zip(candidates, search.evaluator.measure(candidates), strict=True)
        for name, value in candidate.changes
        if found.shared is not None
    )
    needs = ((names, need(compilation)) for names, compilation in captured.narrowed(_least(footprints)))
    narrowed, narrow_need = next((pair for pair in needs if pair[1] is not None), ((), None))
    return Observations(steps, need(captured.unaligned(first)), narrowed, narrow_need)


def room_elsewhere(
    captured: CapturedLaunch, measurer: Measurer, context: Context, footprints: Sequence[Footprint]
) -> tuple[tuple[str, int], ...]:
    """Returns the larger devices on which the least config fits as it is, each with its need there."""
    pairs = [
        (device, one) for device in context.task.roomier if (one := captured.for_device(_least(footprints), device))
    ]
    measured = zip(pairs, measurer.measure([one for _, one in pairs], "allocation"), strict=True)
    return tuple((device.name, found.shared or 0) for (device, _), found in measured if fits(found, device))


def _least(footprints: Sequence[Footprint]) -> int:
    return min((found.shared, index) for index, found in enumerate(footprints) if found.shared is not None)[1]
