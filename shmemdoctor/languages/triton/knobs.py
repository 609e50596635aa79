"""Decides which values of a Triton launch may be turned, and how far."""

from collections.abc import Iterable, Mapping, Sequence

from shmemdoctor.analysis.space import Knob
from shmemdoctor.model import Setting

MIN_TILE = 16  # the least that tl.dot takes on every Triton
_WARPS = (1, 2, 4, 8)


def knobs_for(
    bases: Sequence[Setting], *, autotuned: Iterable[str], named: Iterable[str], found: Iterable[str], depths: set[str]
) -> list[Knob]:
    """Returns the knobs of a launch.

    Tiles only shrink: those `named` by the user, those `found` in the kernel, and the `autotuned` ones, which stay
    within the range that the author listed. `depths` are the constexprs that give a loop's number of stages.
    """
    listed = _integer_values(bases)
    knobs: dict[str, Knob] = {}
    for name in found:
        if name in listed:
            knobs[name] = Knob(name, "tile", _halvings(listed[name]), declared=False)
    for name in autotuned:
        if name in listed and len(listed[name]) > 1:
            knobs[name] = Knob(name, "tile", _within(listed[name]), declared=False)
    for name in named:
        if name in listed:
            knobs[name] = Knob(name, "tile", _halvings(listed[name], floor=1 if min(listed[name]) < MIN_TILE else None))
    for name in ("num_stages", *sorted(depths)):
        if name in listed:
            knobs[name] = Knob(name, "stages", tuple(range(1, max(listed[name]) + 1)))
    if "num_warps" in listed:
        warps = {*_WARPS, *listed["num_warps"], *([16] if max(listed["num_warps"]) >= 8 else [])}
        knobs["num_warps"] = Knob("num_warps", "warps", tuple(sorted(warps)), may_grow=True)
    return [knob for knob in knobs.values() if len(knob.values) > 1]


def _integer_values(bases: Sequence[Setting]) -> Mapping[str, set[int]]:
    values: dict[str, set[int]] = {}
    for base in bases:
        for name, value in base.items():
            if type(value) is int and value > 0:
                values.setdefault(name, set()).add(value)
    return values


def _halvings(listed: set[int], floor: int | None = None) -> tuple[int, ...]:
    values = set(listed)
    for value in listed:
        while value % 2 == 0 and value // 2 >= (floor or MIN_TILE):
            value //= 2
            values.add(value)
    return tuple(sorted(values))


def _within(listed: set[int]) -> tuple[int, ...]:
    if any(value & (value - 1) for value in listed):
        return tuple(sorted(listed))
    return _halvings(listed, floor=min(listed))
