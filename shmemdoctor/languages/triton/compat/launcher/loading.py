"""Loads and launches a compiled kernel through Triton's real driver."""

import functools
from typing import Any

import triton

from shmemdoctor.healing.room import REAL_LIMIT
from shmemdoctor.hooks.monkeypatches import Monkeypatches
from shmemdoctor.languages.triton.compat.launcher.layers import Call, bound_arguments, grid_of
from shmemdoctor.languages.triton.compat.target import target_of
from shmemdoctor.model import Device


def aim_driver(patches: Monkeypatches, device: Device) -> None:
    """Triton generates code for `device`, and refuses a kernel that passes its limit."""
    driver = triton.runtime.driver.active
    # Fixed even for the card itself: a kernel can ask for the target while a fork compiles it.
    patches.set(driver, "get_current_target", lambda: target_of(device))
    if device.local_index is None:
        real = functools.cache(driver.utils.get_device_properties)

        def properties(_index: int) -> dict[str, Any]:
            return {**real(0), "max_shared_mem": device.shared_memory, REAL_LIMIT: real(0)["max_shared_mem"]}

        patches.set(driver.utils, "get_device_properties", properties)


def load_all_from_ptx(patches: Monkeypatches) -> None:
    """The driver takes PTX where it takes a binary, and compiles it for the card that it has."""

    def load(initialise: Any, compiled: Any) -> None:
        if getattr(compiled, "module", None) is None:
            compiled.kernel = compiled.asm["ptx"].encode()
        initialise(compiled)

    patches.wrap(triton.compiler.CompiledKernel, "_init_handles", load)


def launch(compiled: Any, call: Call) -> None:
    function, values = call.layer, list(bound_arguments(call).values())
    if not hasattr(function, "device_caches"):  # before 3.3 the constexprs are left out
        values = [value for index, value in enumerate(values) if index not in function.constexprs]
    compiled[grid_of(call)](*values)
