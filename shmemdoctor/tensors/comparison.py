"""Tells whether two runs on the CPU have written the same, up to the rounding of another order of summation."""

from typing import Any, Literal, NamedTuple

import numpy as np
import torch

from shmemdoctor.tensors.shadow import Shadow, ShadowMemory

_FP32_TOLERANCE = 1e-4
_WORST_ELEMENT = 8  # times the tolerance of the whole
_BEYOND_DOUBT = 4  # times the tolerance: a smaller excess shows neither agreement nor a difference


class Verdict(NamedTuple):
    outcome: Literal["same", "empty", "unclear", "integers", "different"]
    reason: str = ""


def compare(expected: ShadowMemory, actual: ShadowMemory, source: str, *, same_work: bool) -> Verdict:
    """Without `same_work`, the runs did overlapping parts of the launch, and only what both wrote is compared."""
    # A 16-bit input, or a cast in the kernel, means that intermediate tiles are rounded too.
    dtypes = {shadow.dtype for shadow in expected.shadows}
    narrow = [kind for kind in (torch.bfloat16, torch.float16) if kind in dtypes or f"tl.{str(kind)[6:]}" in source]
    pairs = zip(expected.shadows, actual.shadows, strict=True)
    verdicts = filter(None, (_compare(one, other, narrow, same_work) for one, other in pairs))
    order = ("different", "integers", "unclear", "same", "empty")
    return min(verdicts, key=lambda one: order.index(one.outcome), default=Verdict("empty", "it writes nothing"))


def differ_at_all(one: ShadowMemory, other: ShadowMemory) -> bool:
    for first, second in zip(one.shadows, other.shadows, strict=True):
        elements = first.written()
        if _differs(first.values(elements), second.values(elements)).any():
            return True
    return False


def _compare(expected: Shadow, actual: Shadow, narrow: list[Any], same_work: bool) -> Verdict | None:
    name, wanted, found = expected.name, expected.written(), actual.written()
    missing, extra = np.setdiff1d(wanted, found, assume_unique=True), np.setdiff1d(found, wanted, assume_unique=True)
    if same_work and _differs(expected.values(missing), expected.before(missing)).any():  # adding zero is no write
        return Verdict("different", f"{missing.size} of {wanted.size} values of {name} are not written")
    if same_work and _differs(actual.values(extra), actual.before(extra)).any():
        return Verdict("different", f"{extra.size} more values of {name} are written")
    elements = np.intersect1d(wanted, found, assume_unique=True)
    if not elements.size:
        return None
    one, other = expected.values(elements), actual.values(elements)
    differs, finite = _differs(one, other), np.isfinite(one) & np.isfinite(other)
    if not expected.dtype.is_floating_point and differs.any():
        return Verdict("integers", f"{int(differs.sum())} values of {name} differ")
    if np.isnan(one).any():
        return Verdict("unclear", f"its output {name} holds NaN")
    if (differs & ~finite).any():
        return Verdict("different", f"{int((differs & ~finite).sum())} values of {name} are no longer the same number")
    sizes = np.unique(np.abs(one[finite & (one != 0)]))  # a fill value counts once, however often it is written
    if not sizes.size:
        return Verdict("empty", f"its output {name} is all zero or infinite")
    if not differs.any():
        return Verdict("same")
    tolerance = max(_FP32_TOLERANCE, *(torch.finfo(kind).eps for kind in (expected.dtype, *narrow)))
    small, large = np.quantile(sizes, [0.1, 0.9], method="lower")
    lenient, strict = (_error(one[finite], other[finite], scale) for scale in (large, min(large, 64 * small)))
    if strict <= tolerance:
        return Verdict("same")
    reason = f"relative error {lenient:.2g} in {name}"
    if lenient > _BEYOND_DOUBT * tolerance:
        return Verdict("different", reason)
    return Verdict("unclear", f"a {reason} may be rounding")


def _error(one: Any, other: Any, scale: float) -> float:
    """Each element is judged by its own size, or by the typical size where it is small through cancellation."""
    errors = np.abs(one - other) / (np.abs(one) + scale)
    return float(max(np.sqrt(np.mean(errors**2)), errors.max() / _WORST_ELEMENT))


def _differs(one: Any, other: Any) -> Any:
    return (one != other) & ~(np.isnan(one) & np.isnan(other))
