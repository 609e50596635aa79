"""Tells whether two settings of a kernel write the same, up to the rounding of another order of summation.

On the CPU, `compare` looks at two shadow memories. On a GPU, `time_rivals` runs them on copies, and times them too.
"""

import statistics
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
import torch

from shmemdoctor.tensors.arguments import tensors_of
from shmemdoctor.tensors.lazy import view_on
from shmemdoctor.tensors.shadow import Shadow, ShadowMemory

_FP32_TOLERANCE = 1e-4
_WORST_ELEMENT = 8  # times the tolerance of the whole
_BEYOND_DOUBT = 4  # times the tolerance: a smaller excess shows neither agreement nor a difference

Launcher = Callable[[], object]
Timing = float | Literal["different"] | None
_MOST_BYTES = 4 << 30
_CACHE_BYTES = 128 << 20  # more than the L2 cache of any GPU
_ROUNDS, _MOST_MILLISECONDS = 15, 1000
_TOLERANCE, _COMPARED_AT_ONCE = 0.02, 1 << 22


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


class UntimedError(Exception):
    """The launch cannot be timed, for the reason in the message."""


def can_time() -> bool:
    return bool(torch.cuda.is_initialized()) and not torch.cuda.is_current_stream_capturing()


def card_name() -> str:
    """Returns the real card's name, also while torch describes another."""
    return str(torch.cuda._get_device_properties(torch.cuda.current_device()).name)


def release_memory() -> None:
    """A server may size its cache by what is free."""
    if can_time():
        torch.cuda.empty_cache()


def time_rivals(
    arguments: Mapping[str, Any],
    written: Collection[str],
    launchers_on: Callable[[Callable[[Any], Any]], Sequence[Launcher | None]],
) -> list[Timing]:
    """`launchers_on` is given what replaces a tensor by its copy. The first launcher's results are the right ones."""
    outputs = list(tensors_of(value for name, value in arguments.items() if name in written))
    if not (outputs and can_time()):
        raise UntimedError("a CUDA graph is being captured" if outputs else "it is not known what it writes")
    copies = _Copies(_affordable(list(tensors_of(arguments.values())), outputs), outputs)
    try:
        with torch.no_grad():
            launchers = launchers_on(copies.of)
            if launchers[0] is None:
                raise UntimedError("it cannot be launched again")
            agrees = list(_agreements(launchers, copies))
            rivals = [one for one, same in zip(launchers, agrees, strict=True) if one and same]
            times = iter(_medians(rivals, copies))
    except torch.OutOfMemoryError:
        raise UntimedError("the GPU has no room for copies of its tensors") from None
    untimed: dict[bool | None, Timing] = {None: None, False: "different"}
    return [next(times) if same else untimed[same] for same in agrees]


def _affordable(tensors: list[Any], outputs: list[Any]) -> list[Any]:
    """An input such as a server's cache may fill most of the GPU. It is then read where it is."""
    room = min(_MOST_BYTES, torch.cuda.mem_get_info()[0] // 2)
    for chosen in (tensors, outputs):
        if _bytes_in(chosen) + _bytes_in(outputs) + _CACHE_BYTES <= room:  # with the first rival's results
            return chosen
    raise UntimedError("the GPU has no room for copies of its tensors")


def _bytes_in(tensors: list[Any]) -> int:
    return sum({one.untyped_storage().data_ptr(): one.untyped_storage().nbytes() for one in tensors}.values())


class _Copies:
    """Copies a launch's tensors on the GPU. Views of one storage stay views of one storage."""

    def __init__(self, tensors: list[Any], outputs: list[Any]) -> None:
        self._wanted = {tensor.untyped_storage().data_ptr() for tensor in tensors}
        self._storages: dict[int, Any] = {}
        self.outputs = outputs

    def of(self, tensor: Any) -> Any:
        storage = tensor.untyped_storage()
        if storage.data_ptr() not in self._wanted:
            return tensor
        if storage.data_ptr() not in self._storages:
            self._storages[storage.data_ptr()] = storage.clone()
        return view_on(self._storages[storage.data_ptr()], tensor)

    def reset(self) -> None:
        """A kernel that accumulates, or counts in a lock, must start each time as it would the first time."""
        for output in self.outputs:
            self.of(output).untyped_storage().copy_(output.untyped_storage())


def _agreements(launchers: Sequence[Launcher | None], copies: _Copies) -> Iterator[bool | None]:
    expected: list[Any] = []
    for launcher in launchers:
        if launcher is None:
            yield None
            continue
        copies.reset()
        try:
            launcher()
        except Exception:  # its hook or its loading has failed, which says nothing of the others
            if launcher is launchers[0]:
                raise
            yield None
            continue
        results = [copies.of(output) for output in copies.outputs]
        if launcher is launchers[0]:
            expected = [result.clone() for result in results]
        yield all(map(_is_close, results, expected, copies.outputs))


def _is_close(actual: Any, expected: Any, before: Any) -> bool:
    """What neither run has written may be anything, so it does not count."""
    if not actual.is_floating_point():
        return bool(torch.equal(actual, expected))
    if actual.numel() > _COMPARED_AT_ONCE:
        axis = actual.shape.index(max(actual.shape))
        return all(map(_is_close, *(one.tensor_split(2, axis) for one in (actual, expected, before))))
    tolerance = max(_TOLERANCE, torch.finfo(actual.dtype).eps)
    actual, expected, before = (one.float().nan_to_num(1e9, 2e9, -2e9) for one in (actual, expected, before))
    differs = actual != expected
    scale = torch.where(differs | (expected != before), expected, 0)
    return bool(torch.where(differs, actual - expected, 0).norm() <= tolerance * scale.norm())


def _medians(launchers: Sequence[Launcher], copies: _Copies) -> list[float]:
    """The rivals take turns, so that a clock that drifts treats them alike."""
    filler = torch.empty(_CACHE_BYTES, dtype=torch.int8, device=copies.outputs[0].device)
    rounds: list[list[float]] = []
    while len(rounds) < _ROUNDS and sum(map(sum, rounds)) < _MOST_MILLISECONDS:
        pairs = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in launchers]
        for launcher, (start, end) in zip(launchers, pairs, strict=True):
            copies.reset()
            for _ in range(4):  # which empties the cache, and keeps the GPU busy while Python makes the launch
                filler.zero_()
            start.record()
            launcher()
            end.record()
        pairs[-1][1].synchronize()
        rounds.append([start.elapsed_time(end) for start, end in pairs])
    return [statistics.median(times) for times in zip(*rounds, strict=True)]
