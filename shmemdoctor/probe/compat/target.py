"""Naming a device to Triton's compiler."""

from typing import Any

from triton.backends.compiler import GPUTarget

from shmemdoctor.model import Device


def target_of(device: Device) -> Any:
    if device.is_amd:
        return GPUTarget("hip", device.arch, device.warp_size)
    return GPUTarget("cuda", int(device.arch.removeprefix("sm_")), device.warp_size)
