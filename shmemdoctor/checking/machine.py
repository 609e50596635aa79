"""Works out what this machine lets a command use: how many CPUs, and which local GPU, if any, executes each device."""

import contextlib
import functools
import math
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

import psutil

from shmemdoctor.checking.progress import Progress
from shmemdoctor.devices import common_devices, resolve_devices
from shmemdoctor.devices.detection import Detection, detect
from shmemdoctor.errors import UnknownDeviceError, UsageError
from shmemdoctor.model import Device

_FIRST_SPECIFIC_TARGET = (9, 0)
_MEMORY_PER_JOB = 1 << 30
_MAX_DEFAULT_JOBS = 32


def size_of(folder: Path) -> int:
    size = 0
    for parent, _, names in os.walk(folder):
        for name in names:
            with contextlib.suppress(OSError):
                size += os.lstat(os.path.join(parent, name)).st_size
    return size


def usable_jobs(asked: int | None, cgroups: Path = Path("/sys/fs/cgroup")) -> int:
    """Returns no more than the CPUs and the memory that this process really has, in a container too."""
    cpus = min([len(os.sched_getaffinity(0)), *_cpu_quotas(cgroups)])
    memory = min([psutil.virtual_memory().available, *_memory_limits(cgroups)])
    return max(1, min(asked or _MAX_DEFAULT_JOBS, cpus, memory // _MEMORY_PER_JOB))


def _groups(root: Path) -> Iterator[Path]:
    """Yields this process's control group and those above it."""
    yield root
    with contextlib.suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            own = Path(path.lstrip("/"))
            yield from (root / controllers / folder for folder in (own, *own.parents))


def _cpu_quotas(root: Path) -> Iterator[int]:
    for group in _groups(root):
        for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            with contextlib.suppress(OSError, ValueError):
                quota, period = map(int, " ".join((group / name).read_text() for name in names).split())
                if quota > 0:
                    yield math.ceil(quota / period)


def _memory_limits(root: Path) -> Iterator[int]:
    for group in _groups(root):
        for name in ("memory.max", "memory.limit_in_bytes"):
            with contextlib.suppress(OSError, ValueError):
                yield int((group / name).read_text())


class Placement:
    """The devices that a command is for. `execute` is True for all, None for the local ones, and False for none."""

    def __init__(
        self, names: str | Sequence[str], execute: bool | None, progress: Progress, flag: str = "--execute"
    ) -> None:
        self._execute, self._progress = execute, progress
        self.asked = resolve_devices([names] if isinstance(names, str) else names, self._named_local)
        if execute and self._detection.obstacle:
            raise UsageError(f"{flag} needs a GPU: {self._detection.obstacle}")
        for device in self.asked if execute else ():
            if self.host(device) is None:
                raise UsageError(f"cannot execute as {device.label}: {obstacle_to(device, self._detection.gpus[0])}")

    @functools.cached_property
    def _detection(self) -> Detection:
        return detect()

    @functools.cached_property
    def local(self) -> tuple[Device, ...]:
        """Two of one model are told apart only if they execute."""
        found = self._detection
        if found.obstacle:
            self._progress.note(f"note: {found.obstacle}; using the virtual GPU")
        return found.distinct if self._execute is False or found.obstacle else found.gpus

    @property
    def chosen(self) -> tuple[Device, ...]:
        """The user's own code is checked on the devices that were asked for, or the local ones, or the common ones."""
        return self.asked or (self.local[:1] if self._execute else self.local) or common_devices()

    def host(self, device: Device) -> Device | None:
        if self._execute is False or (not self._execute and device.local_index is None) or self._detection.obstacle:
            return None
        if device.local_index is not None:
            return device
        return next((gpu for gpu in self._detection.gpus if not obstacle_to(device, gpu)), None)

    def _named_local(self) -> tuple[Device, ...]:
        if not self._detection.gpus:
            raise UnknownDeviceError(
                f"device 'local': {self._detection.obstacle}; name a GPU, such as rtx4090 or common"
            )
        return self.local


def obstacle_to(device: Device, host: Device) -> str | None:
    """Returns why `host` cannot run code that was generated for `device`."""
    if device.is_amd != host.is_amd:
        return f"the local {host.label} is from another vendor"
    if device.arch != host.arch:
        if device.is_amd:
            return f"AMD code runs only on its own architecture, and the local GPU is {host.label}"
        if device.capability > host.capability:
            return f"it is newer than the local {host.label}"
        if device.capability >= _FIRST_SPECIFIC_TARGET:
            return (
                f"Triton generates {device.arch}a code, which is architecture-specific and does not run on {host.label}"
            )
    if device.shared_memory > host.shared_memory:
        return f"its limit of {device.shared_memory} B is above the {host.shared_memory} B of the local {host.label}"
    return None
