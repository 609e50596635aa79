"""Makes the extra measurements from which the causes of a failure are derived."""

from collections.abc import Sequence

from shmemdoctor.analysis.causes import Observations, Step
from shmemdoctor.analysis.search import Search
from shmemdoctor.examination.measuring import Measurer
from shmemdoctor.languages.interface import CapturedLaunch, Compilation
from shmemdoctor.model import Footprint


def observe(
    captured: CapturedLaunch, search: Search, measurer: Measurer, footprints: Sequence[Footprint], first: int
) -> Observations:
    """`first` is the config whose need the error prints."""

    def need(compilation: Compilation | None) -> int | None:
        return measurer.measure_one(compilation, "allocation").shared if compilation else None

    space = search.space
    candidates = [step for name in space.knobs if (step := space.step_down(first, name))]
    steps = tuple(
        Step(name, space.knobs[name].kind, int(space.bases[first][name] or 0), value, found.shared)
        for candidate, found in zip(candidates, search.evaluator.measure(candidates), strict=True)
        for name, value in candidate.changes
        if found.shared is not None
    )
    least = min((found.shared, index) for index, found in enumerate(footprints) if found.shared is not None)[1]
    needs = ((names, need(compilation)) for names, compilation in captured.narrowed(least))
    narrowed, narrow_need = next((pair for pair in needs if pair[1] is not None), ((), None))
    return Observations(steps, need(captured.unaligned(first)), narrowed, narrow_need)
