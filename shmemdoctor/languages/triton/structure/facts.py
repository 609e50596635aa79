"""Puts what the code says of a change into words, each with its line."""

import os

from shmemdoctor.languages.interface import TileFacts
from shmemdoctor.languages.triton.compat.launcher.layers import Call, bound_arguments, grid_of
from shmemdoctor.languages.triton.structure.grids import GridError
from shmemdoctor.languages.triton.structure.reading import Place
from shmemdoctor.languages.triton.structure.retiling import Retiling, Step


def facts_of(retiling: Retiling, original: Call) -> TileFacts:
    """`original` is the call to the JIT function as the author wrote it."""
    if not retiling.steps:
        return TileFacts("schedule_only")

    def line(place: Place) -> str:
        is_own = place.file == original.layer.fn.__code__.co_filename
        return f"line {place.line}" + ("" if is_own else f" of {os.path.basename(place.file)}")

    objecting = [(step, step.objection) for step in retiling.steps if step.objection]
    for step, objection in sorted(objecting, key=lambda pair: (pair[1].kind == "unknown", pair[1].kind == "value")):
        if objection.kind == "unknown":
            what = f"{objection.text} on {line(objection.place)}"
            reason = f"{step.name} is not shown to be a tile, since {what} is not understood"
            return TileFacts("unknown", reason, tuple(step.name for step, _ in objecting))
        reason = f"{step.name} {objection.text}, {line(objection.place)}"
        if objection.kind == "value":
            return TileFacts("unsuitable", reason)
        return TileFacts("impure", reason, (step.name,), bool(step.axes), objection.kind == "chunk")
    try:
        if not original.keywords.get("warmup"):
            retiling.grid(grid_of(original), bound_arguments(original))
    except GridError as error:
        return TileFacts("unsuitable", str(error))

    def role(step: Step) -> str:
        loops = [f"the loop on {line(place)}" for place in step.loops[:2]]
        cuts = " and ".join([*(["the grid"] if step.axes else []), *loops])
        doubt = next((f", but {text} on {line(place)}" for place, text in step.doubts.items()), "")
        return f"{step.name} only cuts up {cuts}{doubt}" if cuts else f"{step.name} does not reach the result"

    def has_twin(step: Step) -> bool:
        others = (other for other in retiling.steps if other is not step)
        is_mixed = any(one.cover is None or one.cover.is_persistent for one in retiling.steps)
        return any(is_mixed or (step.axes and other.axes) or (step.loops and other.loops) for other in others)

    doubted = [step for step in retiling.steps if step.doubts]
    alone = tuple(step.name for step in doubted if has_twin(step))
    return TileFacts("doubtful" if doubted else "pure", "; ".join(map(role, retiling.steps)), alone)
