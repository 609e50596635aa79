"""Gives each of two runs of a kernel on the CPU a private memory, and tells whether they have written the same.

The memory is filled as it is touched, so that a tensor's size costs nothing. Where the launch's own values would prove
nothing, because they are zero, constant or not computed, it holds noise.
"""

import functools
from typing import Any, Literal, NamedTuple

import numpy as np
import torch

from shmemdoctor.tensors import marks
from shmemdoctor.tensors.arguments import bytes_of, lazy_zeros, view_on

Data = Literal["signed", "positive", "jittered"]
"""The noise has both signs, or is positive for kernels that take a root, or is also added to the launch's values."""
Match = Literal["same", "within", "overlap"]
"""Two runs do the same work, or the first's is probably among the second's, or they only have some in common."""
_NOISE_LENGTH = 65521  # a prime, so that no stride meets the same values again soon
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_UNTOUCHED, _READ, _WRITTEN = range(3)
_FP32_TOLERANCE = 1e-4
_WORST_ELEMENT = 8  # times the tolerance of the whole
_BEYOND_DOUBT = 4  # times the tolerance: a smaller excess shows neither agreement nor a difference


class UncomputedError(Exception):
    """The kernel reads integers that were never computed, and noise cannot stand in for an index or a length."""


class Shadow:
    """Stands in for one storage."""

    def __init__(self, name: str, tensor: Any, data: Data, number: int) -> None:
        self.name, self.dtype, self._data, self._number = name, tensor.dtype, data, number
        original, self.width = marks.storage_of(tensor), tensor.element_size()
        self.storage = lazy_zeros(original.nbytes())
        self._source, self._bits = (self._elements(one) for one in (original, self.storage))
        self._owners = original, lazy_zeros(len(self._bits))  # the arrays do not keep their storages alive
        self._state = bytes_of(self._owners[1])
        self._writes: list[Any] = []
        self._is_uncomputed = bool(marks.origins_of([original]))
        sample = self._source[:: len(self._source) // 509 + 1]
        self._is_constant = len(sample) > 1 and bool((sample == sample[0]).all()) and self._is_finite(sample[:1])

    def touch(self, elements: Any, *, writes: bool, shaken: bool) -> None:
        """Fills these elements if they are touched for the first time. `shaken` floats get other values than usual."""
        fresh = elements[self._state[elements] == _UNTOUCHED]
        if fresh.size:
            self._bits[fresh] = self._source[fresh] if writes else self._lively(fresh)
            if shaken and not writes and self.dtype.is_floating_point:
                self._bits[fresh] = self._shaken(self._bits[fresh], self._noise_at(fresh + 1))
            self._state[fresh] = _READ
        if writes:
            self._writes.append(elements[self._state[elements] != _WRITTEN])
            self._state[elements] = _WRITTEN

    def written(self) -> Any:
        return np.unique(np.concatenate([np.empty(0, np.int64), *self._writes]))

    def values(self, elements: Any) -> Any:
        return self._as_numbers(self._bits[elements])

    def before(self, elements: Any) -> Any:
        return self._as_numbers(self._source[elements])

    def _lively(self, elements: Any) -> Any:
        own = self._source[elements]
        if not self.dtype.is_floating_point and self.width > 1:
            if self._is_uncomputed:
                raise UncomputedError(f"its integer input {self.name} comes from a kernel that did not run")
            return own
        noise = self._noise_at(elements)
        if self._is_uncomputed or self._is_constant:
            return noise
        if not self.dtype.is_floating_point:
            return own
        if self._data == "jittered":
            own = self._shaken(own, noise)
        return np.where(own == 0, noise, own)

    def _noise_at(self, elements: Any) -> Any:
        return _noise(self.dtype, self._data == "positive")[(elements + 7919 * self._number) % _NOISE_LENGTH]

    def _shaken(self, bits: Any, noise: Any) -> Any:
        values = self._as_numbers(bits) * (1 + self._as_numbers(noise) / 4)
        return torch.from_numpy(values).to(self.dtype).view(_INTEGERS[self.width]).numpy()

    def _elements(self, storage: Any) -> Any:
        data = bytes_of(storage)
        return data[: len(data) // self.width * self.width].view(f"i{self.width}")

    def _as_numbers(self, bits: Any) -> Any:
        values = torch.from_numpy(bits).view(self.dtype)
        return (values.double() if self.dtype.is_floating_point else values.long()).numpy()

    def _is_finite(self, bits: Any) -> bool:
        return bool(np.isfinite(self._as_numbers(bits.copy())).all())


class ShadowMemory:
    def __init__(self, data: Data) -> None:
        self._data = data
        self._by_storage: dict[int, Shadow] = {}

    @property
    def shadows(self) -> list[Shadow]:
        return list(self._by_storage.values())

    def view(self, name: str, tensor: Any) -> Any:
        """Returns the tensor's twin in this memory."""
        key = id(marks.storage_of(tensor))
        if key not in self._by_storage:
            self._by_storage[key] = Shadow(name, tensor, self._data, len(self._by_storage))
        return view_on(self._by_storage[key].storage, tensor)

    def touch(self, addresses: Any, width: int, *, writes: bool, shaken: bool = False) -> None:
        low, high = int(addresses.min()), int(addresses.max())
        for shadow in self._by_storage.values():
            start, size = shadow.storage.data_ptr(), shadow.storage.nbytes()
            if low < start + size and high >= start:
                offsets = addresses.ravel().astype(np.int64) - start
                if low < start or high >= start + size:
                    offsets = offsets[(offsets >= 0) & (offsets < size)]
                for part in range(0, width, shadow.width):  # a pointer may have been cast to a wider type
                    shadow.touch((offsets + part) // shadow.width, writes=writes, shaken=shaken)


@functools.cache
def _noise(dtype: Any, positive: bool) -> Any:
    values = torch.rand(_NOISE_LENGTH, generator=torch.Generator().manual_seed(0))
    if dtype.is_floating_point:
        values = values * 0.5 + 0.25 if positive else values - 0.5
    elif dtype == torch.bool:
        values = values < 0.8
    else:
        values = (values * 16).long() - (8 if dtype.is_signed else 0)
    return values.to(dtype).view(_INTEGERS[dtype.itemsize]).numpy()


class Verdict(NamedTuple):
    outcome: Literal["same", "empty", "unclear", "integers", "different"]
    reason: str = ""


def compare(expected: ShadowMemory, actual: ShadowMemory, source: str, match: Match) -> Verdict:
    # A 16-bit input, or a cast in the kernel, means that intermediate tiles are rounded too.
    dtypes = {shadow.dtype for shadow in expected.shadows}
    narrow = [kind for kind in (torch.bfloat16, torch.float16) if kind in dtypes or f"tl.{str(kind)[6:]}" in source]
    pairs = zip(expected.shadows, actual.shadows, strict=True)
    verdicts = filter(None, (_compare(one, other, narrow, match) for one, other in pairs))
    order = ("different", "integers", "unclear", "same", "empty")
    worst = min(verdicts, key=lambda one: order.index(one.outcome), default=Verdict("empty", "it writes nothing"))
    if match != "same" and worst.outcome in ("different", "integers") and "atomic" in source:
        return Verdict("unclear", "the programs that were tried may add other parts to one result")
    return worst


def differ_at_all(one: ShadowMemory, other: ShadowMemory) -> bool:
    for first, second in zip(one.shadows, other.shadows, strict=True):
        elements = first.written()
        if _differs(first.values(elements), second.values(elements)).any():
            return True
    return False


def _compare(expected: Shadow, actual: Shadow, narrow: list[Any], match: Match) -> Verdict | None:
    name, wanted, found = expected.name, expected.written(), actual.written()
    missing, extra = np.setdiff1d(wanted, found, assume_unique=True), np.setdiff1d(found, wanted, assume_unique=True)
    is_short = _differs(expected.values(missing), expected.before(missing)).any()  # adding zero is no write
    if is_short and match == "same":
        return Verdict("different", f"{missing.size} of {wanted.size} values of {name} are not written")
    if is_short and match == "within":
        return Verdict("unclear", f"no program that was tried writes {missing.size} values of {name}")
    if match == "same" and _differs(actual.values(extra), actual.before(extra)).any():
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
