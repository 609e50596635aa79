"""Tells whether two runs of a kernel left the same outputs, up to the rounding of another order of summation."""

from typing import Any

import torch

from shmemdoctor.tensors.snapshot import TensorSnapshot

_FP32_TOLERANCE = 1e-4
_WORST_ELEMENT = 4  # times the tolerance of the whole


def emptiness(data: TensorSnapshot, outputs: dict[int, Any]) -> str | None:
    """Returns why these outputs could not tell a wrong setting from a right one."""
    if not outputs:
        return "it leaves its outputs unchanged on this data"
    for index, after in outputs.items():
        before, values = _values(data, index, data.before[index]), _values(data, index, after)
        written = values[_differs(before, values)]
        if written.isnan().any():
            return f"its output {data.names[index]} holds NaN"
        if not (written.isfinite() & (written != 0)).any():
            return f"its output {data.names[index]} is all zero or infinite"
    return None


def difference(data: TensorSnapshot, expected: dict[int, Any], actual: dict[int, Any], source: str) -> str | None:
    # A 16-bit input, or a cast in the kernel, means that intermediate tiles are rounded too.
    narrow = [
        dtype for dtype in (torch.bfloat16, torch.float16) if dtype in data.dtypes or f"tl.{_name(dtype)}" in source
    ]
    for index in sorted({*expected, *actual}):
        start, name, dtype = data.before[index], data.names[index], data.dtypes[index]
        before, one, other = (
            _values(data, index, d) for d in (start, expected.get(index, start), actual.get(index, start))
        )
        disagree = _differs(one, other)
        if not disagree.any():
            continue
        if not dtype.is_floating_point or not (one[disagree].isfinite() & other[disagree].isfinite()).all():
            return f"{int(disagree.sum())} values of {name} differ"
        written, rewritten = _differs(before, one), _differs(before, other)
        tolerance = max(_FP32_TOLERANCE, *(torch.finfo(kind).eps for kind in (dtype, *narrow)))
        error = _relative_error(before, one, other, (written | rewritten) & one.isfinite())
        if not error <= tolerance:
            missing = int((written & ~rewritten).sum())
            if missing > written.sum() / 10:
                return f"{missing} of {int(written.sum())} values of {name} are not written"
            return f"relative error {error:.2g} in {name}"
    return None


def _relative_error(before: Any, one: Any, other: Any, where: Any) -> float:
    before, one, other = before[where], one[where], other[where]
    # An output that is added to is judged by what was added.
    added = (one - before).nan_to_num()
    scale = one if one.norm() <= added.norm() else added
    gap = (one - other).abs()
    return float(max(gap.norm() / scale.norm(), gap.max() / scale.abs().max() / _WORST_ELEMENT))


def _values(data: TensorSnapshot, index: int, raw: Any) -> Any:
    values = torch.from_numpy(raw).view(data.dtypes[index])
    return values.double() if values.is_floating_point() else values.long()


def _differs(one: Any, other: Any) -> Any:
    return (one != other) & ~(one.isnan() & other.isnan())


def _name(dtype: Any) -> str:
    return str(dtype).removeprefix("torch.")
