"""Keeps track of the tensors whose address the script has taken, and finds those that a kernel can reach by it."""

import sys
from collections.abc import Iterable
from types import FrameType
from typing import Any

import numpy as np
import torch

from shmemdoctor.hooks.monkeypatches import Monkeypatches
from shmemdoctor.languages.interface import Effects
from shmemdoctor.probe.virtual_gpu.reads import Reads
from shmemdoctor.source import sites
from shmemdoctor.tensors import marks
from shmemdoctor.tensors.arguments import bytes_of, tensors_of
from shmemdoctor.tensors.lazy import align

_LARGEST_TABLE = 1 << 23  # bytes
_FORWARDERS = ("torch.overrides", "torch.storage", "torch._tensor", "torch.utils._device")


def install(patches: Monkeypatches, reads: Reads) -> None:
    def address_of(original: Any, storage: Any) -> Any:
        expose(storage, sys._getframe(2), reads)
        return original(storage)

    patches.wrap(torch.UntypedStorage, "data_ptr", address_of)


def expose(storage: Any, caller: FrameType | None, reads: Reads) -> None:
    while caller and caller.f_globals.get("__name__") in _FORWARDERS:
        caller = caller.f_back
    if caller is None or sites.is_machinery(caller.f_code.co_filename) or isinstance(storage, torch.Tensor):
        return
    if marks.first_place([storage]) is None:  # the host can read its own memory through the address
        storage._virtual_shared = True
        if origins := marks.origins_of([storage]):
            reads.show(origins, "data_ptr")
    elif storage not in marks.exposed:
        align(storage)
    marks.exposed.add(storage)


def reached_by(effects: Effects) -> list[Any]:
    """Returns the storages that a launch can reach other than through its tensors: by an address, or a distance."""
    exposed = list(marks.exposed)
    if not exposed or effects.follows_addresses:
        return exposed
    tensors = list(tensors_of(effects.arguments.values()))
    tables = marks.distinct(marks.storages_in(filter(_is_table, tensors)))
    parts = [bytes_of(table)[: table.nbytes() // 8 * 8].view(np.int64) for table in tables]
    numbers = np.concatenate([np.array(list(_integers(effects.arguments.values())), np.int64), *parts])
    reached = _holding(numbers, exposed)
    for tensor in tensors:
        if (own := marks.storage_of(tensor)) in marks.exposed:
            start, others = own.data_ptr(), [storage for storage in exposed if storage is not own]
            far = numbers[(numbers < 0) | (numbers * tensor.element_size() > 2 * own.nbytes())]
            reached += _holding(
                np.concatenate([start + far, start + far * tensor.element_size()]), others, exactly=True
            )
    return reached


def _is_table(tensor: Any) -> bool:
    is_wide = tensor.element_size() == 8 and not tensor.is_floating_point()
    return bool(is_wide and marks.storage_of(tensor).nbytes() <= _LARGEST_TABLE)


def _integers(values: Iterable[Any]) -> Iterable[int]:
    for value in values:
        if isinstance(value, tuple):
            yield from _integers(value)
        elif type(value) is int and abs(value) < 1 << 56:
            yield value


def _holding(addresses: Any, storages: list[Any], *, exactly: bool = False) -> list[Any]:
    ordered = np.sort(addresses)
    spans = [(start := one.data_ptr(), start + (1 if exactly else one.nbytes())) for one in storages]
    counts = np.diff(np.searchsorted(ordered, np.array(spans, np.int64).reshape(-1, 2)))
    return [storage for storage, count in zip(storages, counts, strict=True) if count]
