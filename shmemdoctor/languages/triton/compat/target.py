"""Names a device to Triton's compiler."""

from typing import Any

import torch
import triton

from shmemdoctor.languages.triton.compat import triton2
from shmemdoctor.model import Device

TRITON_VERSION: str = triton.__version__


def arch_of(target: Any) -> str:
    return f"sm_{target.arch}" if isinstance(target.arch, int) else str(target.arch).partition(":")[0]


def current_arch() -> str:
    return arch_of(current_target())


def current_limit() -> int:
    """Returns the shared memory that Triton lets a block use. Triton 2.x has no use for it here."""
    if triton2.IS_ACTIVE:
        return 0
    driver = triton.runtime.driver.active
    return int(driver.utils.get_device_properties(driver.get_current_device())["max_shared_mem"])


def current_target() -> Any:
    if not triton2.IS_ACTIVE:
        return triton.runtime.driver.active.get_current_target()
    major, minor = torch.cuda.get_device_capability()
    return triton2.Target("hip" if torch.version.hip else "cuda", major * 10 + minor)


def target_of(device: Device) -> Any:
    backend, arch = ("hip", device.arch) if device.is_amd else ("cuda", int(device.arch.removeprefix("sm_")))
    if triton2.IS_ACTIVE:
        return triton2.Target(backend, arch)
    from triton.backends.compiler import GPUTarget

    return GPUTarget(backend, arch, device.warp_size)
