"""Applies the edits of a fixes file in the user's own process.

Makes the local GPU pass for another device.
"""

import contextlib
import functools
import os
import tempfile
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch

from shmemdoctor import languages
from shmemdoctor.model import Device, Footprint
from shmemdoctor.model.codec import decode
from shmemdoctor.protocol import DEFAULT_TIMEOUT, Plan
from shmemdoctor.store.cache import cache_folder
from shmemdoctor.store.fixes import Entry
from shmemdoctor.system.monkeypatches import Monkeypatches

if TYPE_CHECKING:
    from shmemdoctor.languages.interface import Compilation, Goal


def apply_edits(entries: Sequence[Entry], on_stale: Callable[[str], object] | None = None) -> None:
    for name, language in languages.load_all().items():
        own = [entry for entry in entries if entry.recipe.language == (language.writes or name)]
        language.apply(own, measure_apart, on_stale)


def measure_apart(compilation: "Compilation", goal: "Goal") -> Footprint:
    """A launch that no entry has seen may crash the compiler, so it is measured in a disposable fork."""
    from shmemdoctor.examination.measuring import Measurer

    with tempfile.TemporaryDirectory(prefix="shmemdoctor-", ignore_cleanup_errors=True) as folder:
        measurer = Measurer(Plan((), folder, str(cache_folder()), 1, DEFAULT_TIMEOUT), None)
        with contextlib.closing(measurer.pool):
            return measurer.measure_one(compilation, goal)


def execute_as(device: object, host: object) -> None:
    """Both are given as JSON. This holds for the rest of the process, and does not start CUDA."""
    patches, devices = Monkeypatches(), [decode(Device, one) for one in (device, host)]
    os.environ["TORCHINDUCTOR_USE_STATIC_CUDA_LAUNCHER"] = "0"  # that one cannot load PTX
    describe_as(patches, devices[0])
    for language in languages.load_all().values():
        language.execute_as(patches, *devices)


def describe_as(patches: Monkeypatches, device: Device) -> None:
    """Libraries choose their tiles by these answers."""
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
