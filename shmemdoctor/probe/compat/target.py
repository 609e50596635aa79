"""Naming a device to Triton's compiler."""

from typing import Any

import triton
from triton.backends.compiler import GPUTarget

from shmemdoctor.model import Device


def arch_of(target: Any) -> str:
    return f"sm_{target.arch}" if isinstance(target.arch, int) else str(target.arch).partition(":")[0]


def current_arch() -> str:
    return arch_of(triton.runtime.driver.active.get_current_target())


def target_of(device: Device) -> Any:
    if device.is_amd:
        return GPUTarget("hip", device.arch, device.warp_size)
    return GPUTarget("cuda", int(device.arch.removeprefix("sm_")), device.warp_size)
