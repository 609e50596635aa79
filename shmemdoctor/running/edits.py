"""Sets the languages up in the user's own process: with the edits of a fixes file, or as on another device."""

import contextlib
import functools
import tempfile
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch

from shmemdoctor import languages
from shmemdoctor.languages.stored_fixes import StoredFixes
from shmemdoctor.model import Device, Footprint
from shmemdoctor.model.codec import decode
from shmemdoctor.protocol import Plan
from shmemdoctor.store.cache import cache_folder
from shmemdoctor.store.fixes import EditEntry
from shmemdoctor.system.monkeypatches import Monkeypatches

if TYPE_CHECKING:
    from shmemdoctor.languages.interface import Compilation, Goal


def apply_edits(entries: Sequence[EditEntry], on_stale: Callable[[str], object] | None = None) -> None:
    for name, language in languages.load_all().items():
        if own := [entry for entry in entries if entry.applied_by == name]:
            language.apply(StoredFixes(languages.abilities_of(name).title, own, on_stale), _measure_apart)


def _measure_apart(compilation: "Compilation", goal: "Goal") -> Footprint:
    """A launch that no entry has seen may crash the compiler, so it is measured in a disposable fork."""
    from shmemdoctor.examination.measuring import Measurer

    with tempfile.TemporaryDirectory(prefix="shmemdoctor-", ignore_cleanup_errors=True) as folder:
        measurer = Measurer(Plan((), folder, str(cache_folder()), 1), None)
        with contextlib.closing(measurer.pool):
            return measurer.measure_one(compilation, goal)


def execute_as(device: object, host: object) -> None:
    """Makes `host` pass for `device` from now on, without starting CUDA. Both are given as JSON."""
    patches = Monkeypatches()
    pretended, real = decode(Device, device), decode(Device, host)
    describe_as(patches, pretended)
    for language in languages.load_all().values():
        language.execute_as(patches, pretended, real)


def describe_as(patches: Monkeypatches, device: Device) -> None:
    """Makes torch give the device's name and limits, by which libraries choose their tiles."""
    real = functools.cache(functools.partial(torch.cuda.get_device_properties, 0))

    class Properties:
        name, (major, minor) = device.driver_name, device.capability
        shared_memory_per_block_optin = device.opt_in_shared
        shared_memory_per_multiprocessor = device.shared_per_multiprocessor

        def __getattr__(self, name: str) -> Any:
            return getattr(real(), name)

    def properties(*_: Any, **__: Any) -> Properties:
        real()  # a fork may ask later, and must not touch CUDA
        return Properties()

    patches.set(torch.cuda, "get_device_properties", properties)
