"""Prints what NVIDIA's libraries say of the local GPUs, as JSON. No context is created on any of them."""

import contextlib
import ctypes
import json
import os
from typing import Any

import pynvml

_NO_DEVICE = 100
_MAJOR, _MINOR, _OVERSIZED_SHARED = 75, 76, 150
_HAS_OVERSIZED_MODE = (10, 7)
# CUdevice_attribute. NVML has no query for any of these.
_ATTRIBUTES = {
    "warp_size": 10,
    "multiprocessors": 16,
    "threads_per_multiprocessor": 39,
    "shared_per_multiprocessor": 81,
    "registers_per_multiprocessor": 82,
    "shared_memory": 97,
    "blocks_per_multiprocessor": 106,
    "reserved_per_block": 111,
}


class _CudaDriverError(Exception):
    """The CUDA driver cannot be asked, for the reason in the message."""


def main() -> None:
    driver, listed, obstacle = None, [], None
    try:
        pynvml.nvmlInit()
        driver, listed = _text(pynvml.nvmlSystemGetDriverVersion()), _listed_by_nvml()
    except pynvml.NVMLError as error:
        code = getattr(error, "value", None)
        if code in (pynvml.NVML_ERROR_LIBRARY_NOT_FOUND, pynvml.NVML_ERROR_DRIVER_NOT_LOADED):
            obstacle = "no NVIDIA driver was found"
        elif code == pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH:
            obstacle = "the NVIDIA driver and its libraries mismatch (a reboot usually cures it)"
        else:
            obstacle = f"the NVIDIA driver does not answer ({error})"
    try:
        # CUDA's order is the one that torch uses. It follows CUDA_VISIBLE_DEVICES, and can differ from NVML's.
        gpus, obstacle = _listed_by_cuda(), None
    except _CudaDriverError as error:
        gpus, obstacle = _visible(listed), obstacle or f"{error}, so the limits are the catalogue's"
    if listed and not gpus:
        obstacle = "CUDA_VISIBLE_DEVICES hides every GPU"
    print(json.dumps({"driver": driver, "gpus": gpus, "obstacle": obstacle}))


def _listed_by_nvml() -> list[tuple[str, dict[str, Any] | None]]:
    listed: list[tuple[str, dict[str, Any] | None]] = []
    for index in range(pynvml.nvmlDeviceGetCount()):
        listed.append(("", None))
        with contextlib.suppress(pynvml.NVMLError):  # one GPU that is lost must not hide the others
            handle = pynvml.nvmlDeviceGetHandleByIndex(index)
            major, minor = pynvml.nvmlDeviceGetCudaComputeCapability(handle)
            gpu = {"driver_name": _text(pynvml.nvmlDeviceGetName(handle)), "arch": f"sm_{major}{minor}"}
            listed[-1] = _text(pynvml.nvmlDeviceGetUUID(handle)), gpu
    return listed


def _visible(listed: list[tuple[str, dict[str, Any] | None]]) -> list[dict[str, Any]]:
    entries = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(len(listed))))).split(",")
    gpus = []
    for entry in map(str.strip, entries):
        by_index = [gpu for index, (_, gpu) in enumerate(listed) if entry == str(index)]
        matches = by_index + [gpu for uuid, gpu in listed if len(entry) > len("GPU-") and uuid.startswith(entry)]
        if len(matches) != 1:  # as in CUDA, an entry that names no GPU ends the list
            break
        gpus += matches
    return [gpu for gpu in gpus if gpu]


def _listed_by_cuda() -> list[dict[str, Any]]:
    try:
        cuda = ctypes.CDLL("nvcuda.dll" if os.name == "nt" else "libcuda.so.1")
    except OSError:
        raise _CudaDriverError("the CUDA driver library cannot be loaded") from None

    def ask(function: str, *arguments: int, kind: Any = ctypes.c_int) -> int:
        answer = kind()
        if status := getattr(cuda, function)(ctypes.byref(answer), *arguments):
            raise _CudaDriverError(f"the CUDA driver answers {function} with error {status}")
        return int(answer.value)

    status = cuda.cuInit(0)
    if status == _NO_DEVICE:
        return []
    if status:
        raise _CudaDriverError(f"the CUDA driver does not start (error {status})")
    gpus = []
    for ordinal in range(ask("cuDeviceGetCount")):
        device, name = ask("cuDeviceGet", ordinal), ctypes.create_string_buffer(256)
        cuda.cuDeviceGetName(name, len(name), device)
        major, minor = (ask("cuDeviceGetAttribute", attribute, device) for attribute in (_MAJOR, _MINOR))
        memory = ask("cuDeviceTotalMem_v2", device, kind=ctypes.c_size_t)
        limits = {field: ask("cuDeviceGetAttribute", attribute, device) for field, attribute in _ATTRIBUTES.items()}
        if (major, minor) == _HAS_OVERSIZED_MODE:
            most = ask("cuDeviceGetAttribute", _OVERSIZED_SHARED, device)
            limits.update(shared_memory=most, oversized_shared=most - limits["shared_memory"])
        gpus.append({"driver_name": _text(name.value), "arch": f"sm_{major}{minor}", "memory": memory, **limits})
    return gpus


def _text(value: str | bytes) -> str:
    return value.decode(errors="replace") if isinstance(value, bytes) else value
