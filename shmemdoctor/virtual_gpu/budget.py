"""Weighs what a program's operators would take: the work that the CPU should do of them, and the card's memory."""

import math
import re
from dataclasses import dataclass
from typing import Any

import psutil
import torch

from shmemdoctor.examination.context import Context
from shmemdoctor.made_up.decisions import has_fallback
from shmemdoctor.tensors import marks
from shmemdoctor.virtual_gpu.forecast import MEMORY_WHEN_NEEDED, large
from shmemdoctor.virtual_gpu.reads import Reads

_PRODUCTS = {"mm", "bmm", "addmm", "addmm_", "baddbmm", "baddbmm_", "addbmm", "_int_mm", "_addmm_activation"}
_SIZED = {"empty", "empty_strided", "empty_permuted", "zeros", "ones", "full", "rand", "randn", "randint", "normal"}
_GATHERS = {"embedding", "index_select", "index"}
_SMALLEST = 1 << 20
_NEARLY_FULL = 0.9  # the rest may go to the driver, to workspaces and to fragments
_SPEAKS_OF_MEMORY = re.compile(r"out.?of.?memory|(\b|_)oom(\b|_)|reduce_batch_size", re.IGNORECASE)


@dataclass(frozen=True)
class Cost:
    elements: int
    products: int = 0
    """These are multiply-adds."""

    def within(self, other: "Cost") -> bool:
        return self.elements <= other.elements and self.products <= other.products

    @property
    def is_tiny(self) -> bool:
        return self.elements <= 1 << 12 and self.products <= 1 << 20

    @property
    def seconds(self) -> float:
        """Estimates its time on one core."""
        return self.elements / 3e8 + self.products / 2e10

    @property
    def is_possible(self) -> bool:
        """Tells whether the operator can be computed after all, if the script needs its values."""
        return self.within(Cost(1 << 26, 1 << 33))


class Budget:
    """Small operators always run. Middling ones run until they have used an allowance, and large ones never."""

    _SMALL = Cost(1 << 18, 1 << 24)
    _MIDDLING = Cost(1 << 23, 1 << 30)
    _ALLOWANCE = Cost(1 << 27, 1 << 33)
    _MEMORY = 768 << 20

    def __init__(self) -> None:
        self._spent = Cost(0)
        self._since_check = 0
        self._crowded = False
        self._baseline = psutil.Process().memory_info().rss

    def affords(self, cost: Cost) -> bool:
        if cost.is_tiny:
            return True
        if not cost.within(self._MIDDLING) or self._is_crowded(cost):
            return False
        if cost.within(self._SMALL):
            return True
        self._spent = Cost(self._spent.elements + cost.elements, self._spent.products + cost.products)
        return self._spent.within(self._ALLOWANCE)

    def is_exhausted(self) -> bool:
        """Tells whether even operators whose values the script needs must be skipped."""
        return psutil.Process().memory_info().rss - self._baseline > MEMORY_WHEN_NEEDED

    def _is_crowded(self, cost: Cost) -> bool:
        self._since_check += cost.elements
        if self._since_check > 1 << 23:
            self._since_check = 0
            self._crowded = psutil.Process().memory_info().rss - self._baseline > self._MEMORY
        return self._crowded


def cost_of(name: str, func: Any, args: Any) -> Cost:
    tensors = list(marks.tensors_in(args))
    sizes = [tensor.numel() for tensor in tensors]
    largest = max(sizes, default=0)
    if name.startswith("new_") or (name in _SIZED and not tensors):
        return Cost(math.prod(next((value for value in args if isinstance(value, (list, tuple))), ())))
    if name in _PRODUCTS or name.startswith(("_scaled_mm", "_grouped_mm")):
        left, right = tensors[-2:] if name in _PRODUCTS else tensors[:2]
        result = math.prod(left.shape[:-1]) * right.shape[-1]
        return Cost(max(largest, result), result * left.shape[-1])
    if "attention" in name and len(tensors) >= 3 and tensors[2].dim() >= 2:
        return Cost(largest, 2 * sizes[0] * tensors[2].shape[-2])
    if "convolution" in name and len(tensors) >= 2:
        weight = tensors[2 if "backward" in name else 1]
        positions = sizes[0] // max(tensors[0].shape[1], 1)
        return Cost(max(largest, positions * weight.shape[0]), positions * weight.numel())
    if name in _GATHERS and len(tensors) > 1 and tensors[-1].dtype != torch.bool and tensors[0].dim():
        rows = tensors[0].shape[args[1] if name == "index_select" else 0]
        return Cost(max(sizes[1:]) * (sizes[0] // max(rows, 1)))
    if name == "repeat":
        return Cost(largest * math.prod(args[1]))
    if name in ("cat", "stack"):
        return Cost(sum(sizes))
    if name.startswith(("_foreach", "_fused")):
        return Cost(largest)
    if len(tensors) > 1 and torch.Tag.pointwise in getattr(func, "tags", ()):
        rank = max(tensor.dim() for tensor in tensors)
        shapes = [(1,) * (rank - tensor.dim()) + tuple(tensor.shape) for tensor in tensors]
        return Cost(math.prod(map(max, zip(*shapes, strict=True))))
    return Cost(largest)


def memory_used(device: Any = None) -> int:
    place = marks.place_named("cuda" if device is None else device)
    return sum(storage.nbytes() for storage in list(large) if marks.first_place([storage]) == place)


class CardMemory:
    """Counts the memory that large tensors would take. A real card has less to give, and never more."""

    def __init__(self, context: Context, reads: Reads) -> None:
        self._context, self._reads = context, reads
        self._unchecked = 0

    def allocated(self, storage: Any, place: int) -> None:
        """Memory only runs out for code that would then go another way. Any other would only die of it."""
        if isinstance(storage, torch.Tensor) or storage.nbytes() < _SMALLEST:
            return
        large.add(storage)
        self._unchecked += storage.nbytes()
        total = self._context.device.memory
        if self._unchecked < total // 100:
            return
        self._unchecked, taken = 0, memory_used(place)
        if taken < _NEARLY_FULL * total or not self._context.in_script:
            return
        if self._reads.analysed(lambda: has_fallback(torch.cuda.OutOfMemoryError, _SPEAKS_OF_MEMORY), True):
            message = f"the script may run out of the device's {total >> 30} GiB here, and would then go another way"
            self._context.gap("device-query", message, self._context.sites.here(), "start with a size that fits")
            if taken > total:
                raise torch.cuda.OutOfMemoryError(f"CUDA out of memory. Tried to allocate {storage.nbytes()} bytes.")
