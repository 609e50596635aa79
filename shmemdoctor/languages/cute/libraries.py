"""Lets the libraries that are built on the DSL compile all of their kernels, with no GPU."""

import os
from typing import Any

from shmemdoctor.hooks.monkeypatches import Monkeypatches
from shmemdoctor.languages.interface import CaptureOptions


def install(patches: Monkeypatches, options: CaptureOptions) -> None:
    """The libraries import the DSL before they read their variables."""
    # A kernel or an autotune winner from an earlier run would hide launches.
    variables = {
        "FLASH_ATTENTION_CUTE_DSL_CACHE_ENABLED": "0",
        "QUACK_CACHE_ENABLED": "0",
        "QUACK_FORCE_CACHE_UPDATE": "1",
    }
    os.environ.update(variables)
    if not options.device.is_amd:
        patches.when_imported("cutlass.utils.hardware_info", lambda module: _answer_hardware(patches, options, module))


def _answer_hardware(patches: Monkeypatches, options: CaptureOptions, module: Any) -> None:
    """Whatever else `HardwareInfo` asks the driver is answered by the virtual GPU, or leaves a gap."""

    def without_context(original: Any, *arguments: Any, **keywords: Any) -> None:
        with Monkeypatches() as brief:
            brief.set(module.driver, "cuCtxGetCurrent", lambda: (module.driver.CUresult(0), None))
            original(*arguments, **keywords)

    def clusters(original: Any, info: Any, cluster_size: int, *arguments: Any, **keywords: Any) -> Any:
        if options.device.capability < (9, 0) or not 0 < cluster_size <= 32:
            return original(info, cluster_size, *arguments, **keywords)
        # A real GPU may hold a few less. The number sizes the grid of a persistent kernel.
        return max(1, options.device.multiprocessors // cluster_size)

    if hasattr(module, "driver") and hasattr(getattr(module, "HardwareInfo", None), "get_max_active_clusters"):
        patches.wrap(module.HardwareInfo, "__init__", without_context)
        patches.wrap(module.HardwareInfo, "get_max_active_clusters", clusters)
