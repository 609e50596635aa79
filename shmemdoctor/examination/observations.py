"""The extra measurements from which the causes of a failure are derived."""

from collections.abc import Sequence

from shmemdoctor.analysis.causes import Observations, Step
from shmemdoctor.analysis.search import Search
from shmemdoctor.examination.context import Context
from shmemdoctor.examination.measuring import Measurer, TritonCompilation
from shmemdoctor.languages.triton.compat.requests import Request
from shmemdoctor.languages.triton.launch import TritonLaunch
from shmemdoctor.model import Footprint
from shmemdoctor.tensors.arguments import tensors_of


def observe(
    subject: TritonLaunch,
    search: Search,
    measurer: Measurer,
    context: Context,
    footprints: Sequence[Footprint],
    first: int,
) -> Observations:
    """`first` is the config whose need Triton's error prints."""

    def need(request: Request) -> int | None:
        return measurer.measure_one(TritonCompilation.of(request, context), "allocation").shared

    space = search.space
    candidates = [step for name in space.knobs if (step := space.step_down(first, name))]
    steps = tuple(
        Step(name, space.knobs[name].kind, int(space.bases[first][name] or 0), value, found.shared)
        for candidate, found in zip(candidates, search.evaluator.measure(candidates), strict=True)
        for name, value in candidate.changes
        if found.shared is not None
    )
    if subject.function is None:
        return Observations(steps)
    least = min(
        (i for i, found in enumerate(footprints) if found.shared is not None), key=lambda i: footprints[i].shared or 0
    )
    narrowed: tuple[str, ...] = ()
    narrow_need = None
    for names in _fp32_inputs(subject):
        if (narrow_need := need(subject.kernels[least].request.retyped(names, "*fp32", "*fp16"))) is not None:
            narrowed = names
            break
    return Observations(steps, need(subject.kernels[first].request.unaligned()), narrowed, narrow_need)


def _fp32_inputs(subject: TritonLaunch) -> list[tuple[str, ...]]:
    """The large ones first: small tensors of statistics and scales stay fp32 in 16-bit models."""
    call = subject.captured.variants[0].call
    tensors = {name: tensor for name, value in (call.named if call else {}).items() for tensor in tensors_of([value])}
    inputs = {name: tensor for name, tensor in tensors.items() if name not in subject.roles.written} or tensors
    largest = max((tensor.numel() for tensor in inputs.values()), default=0)
    wide = {name: tensor.numel() for name, tensor in tensors.items() if str(tensor.dtype) == "torch.float32"}
    large = tuple(name for name, size in wide.items() if size * 16 >= largest)
    return list(dict.fromkeys([large, tuple(wide)])) if inputs.keys() & large else []
