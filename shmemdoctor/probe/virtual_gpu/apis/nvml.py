"""Makes pynvml tell the same story as torch."""

import types
from typing import Any

from shmemdoctor.hooks.monkeypatches import Monkeypatches
from shmemdoctor.model import Device

_NOT_SUPPORTED, _LIBRARY_NOT_FOUND = 3, 12
_HANDLE = "virtual-gpu"


def install(patches: Monkeypatches, device: Device) -> None:
    patches.when_imported("pynvml", lambda module: _answer_for(patches, module, device))


def _answer_for(patches: Monkeypatches, nvml: Any, device: Device) -> None:
    def refuse(code: int) -> Any:
        def function(*_: Any, **__: Any) -> None:
            raise nvml.NVMLError(code)

        return function

    if device.is_amd:
        patches.set(nvml, "nvmlInitWithFlags", refuse(_LIBRARY_NOT_FOUND))
        return
    answers: dict[str, Any] = {
        **dict.fromkeys(("nvmlInit", "nvmlInitWithFlags", "nvmlShutdown")),
        **dict.fromkeys(("nvmlDeviceGetHandleByIndex", "nvmlDeviceGetHandleByUUID"), _HANDLE),
        **dict.fromkeys(("nvmlSystemGetCudaDriverVersion", "nvmlSystemGetCudaDriverVersion_v2"), 13000),
        **dict.fromkeys(("nvmlDeviceGetIndex", "nvmlDeviceGetTemperature", "nvmlDeviceGetPowerUsage"), 0),
        **dict.fromkeys(("nvmlDeviceGetClockInfo", "nvmlDeviceGetMaxClockInfo"), 1500),
        "nvmlSystemGetDriverVersion": "580.0",
        "nvmlDeviceGetCount": 1,
        "nvmlDeviceGetName": device.driver_name,
        "nvmlDeviceGetUUID": "GPU-00000000-0000-0000-0000-000000000000",
        "nvmlDeviceGetCudaComputeCapability": device.capability,
        "nvmlDeviceGetMemoryInfo": types.SimpleNamespace(total=device.memory, free=device.memory, used=0, reserved=0),
        "nvmlDeviceGetUtilizationRates": types.SimpleNamespace(gpu=0, memory=0),
        "nvmlDeviceGetComputeRunningProcesses": [],
    }
    for name, value in answers.items():
        patches.set(nvml, name, lambda *_, _value=value, **__: _value)
    # Every other query must not reach a real driver.
    patches.set(nvml, "_nvmlGetFunctionPointer", refuse(_NOT_SUPPORTED))
