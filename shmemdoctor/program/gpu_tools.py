"""Makes the programs and files that describe a GPU, such as nvidia-smi, answer for the virtual one."""

import functools
import glob
import json
import os
import re
import shlex
import sys
from pathlib import Path

from shmemdoctor.analysis.verdicts import BLOCK_DEPTH
from shmemdoctor.model import Device
from shmemdoctor.model.device import GRID_LIMITS
from shmemdoctor.system import gpu_tool
from shmemdoctor.system.startup.sitecustomize import DRIVER

CUDA_VERSION, DRIVER_VERSION, CLOCK_MHZ = 13000, "580.0", 1500
UUID = "GPU-00000000-0000-0000-0000-000000000000"
_NVIDIA = ("nvidia-smi",)
_AMD = ("rocm-smi", "rocminfo", "amd-smi", "rocm_agent_enumerator", "amdgpu-arch")
NAMES = (*_NVIDIA, *_AMD)
_USUAL_FOLDERS = ("/usr/bin", "/usr/lib/wsl/lib", "/opt/rocm/bin", "/opt/rocm/llvm/bin")
_DRIVER_FILES = ("/dev/nvidia*", "/dev/kfd", "/proc/driver/nvidia", "/sys/module/nvidia", "/sys/module/amdgpu")
_ASKS_NVIDIA = re.compile(r"/lib(cuda|nvidia-ml)\.so\.1$|^/proc/driver/nvidia/gpus/.+/.")
_ASKS_AMD = re.compile(r"/lib(amdhip64|hsa-runtime64|amd_smi|rocm_smi64)\.so[.\d]*$|^/sys/class/kfd/")
_KERNELS = (b".nv_fatbin", b".hip_fatbin")
_HEAD, _TAIL = 1 << 21, 1 << 16


def attributes_of(device: Device) -> dict[int, int | None]:
    """The numbers are those of `CUdevice_attribute`, which the runtime shares."""
    return {
        **dict(enumerate((1024, 1024, 1024, BLOCK_DEPTH, *GRID_LIMITS, 49152, 65536, device.warp_size), start=1)),
        12: device.registers_per_multiprocessor,
        13: CLOCK_MHZ * 1000,
        16: device.multiprocessors,
        39: device.threads_per_multiprocessor,
        75: device.capability[0],
        76: device.capability[1],
        81: device.shared_per_multiprocessor,
        82: device.registers_per_multiprocessor,
        95: 1,  # cooperative launches
        97: device.opt_in_shared,
        106: device.blocks_per_multiprocessor,
        111: device.reserved_per_block,
        120: int(device.capability >= (9, 0)),  # clusters
        150: device.shared_memory if device.oversized_shared else None,
    }


def folder_in(folder: Path) -> Path:
    """Returns the folder to put first on the path."""
    return folder / "tools"


def names_for(device: Device) -> tuple[str, ...]:
    return _AMD if device.is_amd else _NVIDIA


def install(folder: Path, device: Device, count: int) -> None:
    memory = f"{device.memory >> 20} MiB"
    known = {"name": device.driver_name, "count": str(count), "uuid": UUID, "memory.used": "0 MiB"}
    known |= {"compute_cap": ".".join(map(str, device.capability)), "memory.total": memory, "memory.free": memory}
    known |= {"driver_version": DRIVER_VERSION, "cuda_version": f"{CUDA_VERSION // 1000}.0"}
    known |= dict.fromkeys(("utilization.gpu", "utilization.memory", "temperature.gpu", "power.draw"), "0")
    known |= {"arch": device.arch, "wavefront": str(device.warp_size), "shared": str(device.shared_memory)}
    known |= {"multiprocessors": str(device.multiprocessors)}
    (tools := folder_in(folder)).mkdir()
    for name in (*names_for(device), "lspci"):
        command = shlex.join([sys.executable, "-IS", gpu_tool.__file__, str(folder), name, json.dumps(known)])
        (tools / name).write_text(f'#!/bin/sh\nexec {command} "$@"\n')
        (tools / name).chmod(0o700)


def install_driver(folder: Path, count: int) -> None:
    """Writes what NVIDIA's driver shows in /proc. The start-up hook knows a virtual GPU by this folder."""
    for index in range(count):
        (folder / DRIVER / "gpus" / f"0000:{index:02x}:00.0").mkdir(parents=True)
    (folder / DRIVER / "version").write_text(f"NVRM version: NVIDIA UNIX Kernel Module  {DRIVER_VERSION}\n")


def substitutes(folder: Path, device: Device, count: int) -> dict[str, str | None]:
    """Returns the files by which a machine with this GPU differs from this one, for any process that looks."""
    places = [*filter(os.path.isabs, os.get_exec_path()), *_USUAL_FOLDERS]
    installed = list(filter(os.path.exists, (f"{place}/{name}" for place in places for name in NAMES)))
    tools = [*installed, *(f"/usr/bin/{name}" for name in names_for(device))]
    own = {path: str(folder_in(folder) / Path(path).name) for path in tools if Path(path).name in names_for(device)}
    driver = str(folder / DRIVER)
    if device.is_amd:
        own |= {"/dev/kfd": os.devnull, "/sys/module/amdgpu": driver}
    else:
        own |= {f"/dev/nvidia{ending}": os.devnull for ending in ("ctl", "-uvm", *range(count))}
        own |= dict.fromkeys(("/proc/driver/nvidia", "/sys/module/nvidia"), driver)
    real = [path for pattern in _DRIVER_FILES for path in glob.glob(pattern)]
    return {**dict.fromkeys([*installed, *real]), **own}


def is_question(path: str, device: Device) -> bool:
    """Tells whether opening or starting the file asks about the GPU, in a way for which there is no substitute."""
    own, other = (_ASKS_AMD, _ASKS_NVIDIA) if device.is_amd else (_ASKS_NVIDIA, _ASKS_AMD)
    if path.startswith("/opt/rocm") and os.path.basename(path) in names_for(device):
        return os.path.dirname(path) not in _USUAL_FOLDERS or not os.path.exists(path)
    return bool(own.search(path) or (other.search(path) and os.path.exists(path)))


def holds_kernels(path: str) -> bool:
    """Tells whether a compiled program or library holds GPU kernels."""
    return any(marker in names_in(path) for marker in _KERNELS)


@functools.lru_cache(maxsize=8)
def names_in(path: str) -> bytes:
    """Returns the ends of a binary, where the names of its libraries and of its sections lie."""
    try:
        with open(path, "rb") as file:
            head = file.read(_HEAD)
            file.seek(max(len(head), file.seek(0, os.SEEK_END) - _TAIL))
            return head + file.read()
    except OSError:
        return b""
