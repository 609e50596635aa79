"""Detects the GPUs of this machine. It asks in another process, since a driver can hang or crash."""

import ast
import contextlib
import importlib.util
import json
import subprocess
from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from shmemdoctor.devices.catalogue import find_device
from shmemdoctor.errors import UnknownDeviceError
from shmemdoctor.model import Device
from shmemdoctor.system.starting import python_calling

_SECONDS = 60


@dataclass(frozen=True)
class Detection:
    gpus: tuple[Device, ...] = ()
    driver: str | None = None
    obstacle: str | None = None
    """This is why nothing can be executed here, in one line."""

    @property
    def distinct(self) -> tuple[Device, ...]:
        """Returns one of each model."""
        models = {(gpu.driver_name, gpu.arch, gpu.shared_memory): gpu for gpu in reversed(self.gpus)}
        return tuple(gpu for gpu in self.gpus if gpu in models.values())


def detect() -> Detection:
    build = torch_build()
    answer = _ask("shmemdoctor.devices.rocm" if build.get("hip") else "shmemdoctor.devices.nvidia")
    seen: Counter[str] = Counter()
    gpus, obstacle = [], answer.get("obstacle")
    for index, reported in enumerate(answer.get("gpus", ())):
        gpu = _device(reported)
        if gpu is None:
            obstacle = f"{reported['driver_name']} is not in the catalogue, and the driver does not give its limits"
            continue
        seen[gpu.name] += 1
        gpus.append(replace(gpu, local_index=index, name=gpu.name if seen[gpu.name] == 1 else f"{gpu.name} #{index}"))
    if gpus and not obstacle and not (build.get("cuda") or build.get("hip")):
        obstacle = "this torch is built for the CPU only"
    if not (gpus or obstacle):
        obstacle = "no GPU was found"
    return Detection(tuple(gpus), answer.get("driver"), obstacle)


def torch_build() -> dict[str, Any]:
    """Returns what `torch.version` holds, without the seconds that importing torch takes."""
    values = {}
    with contextlib.suppress(ImportError, OSError, SyntaxError, ValueError):
        spec = importlib.util.find_spec("torch")
        source = Path(spec.origin).with_name("version.py").read_bytes() if spec and spec.origin else b""
        for node in ast.parse(source).body:
            if isinstance(node, (ast.Assign, ast.AnnAssign)) and isinstance(node.value, ast.Constant):
                values[ast.unparse(node.targets[0] if isinstance(node, ast.Assign) else node.target)] = node.value.value
    return values


def _ask(module: str) -> dict[str, Any]:
    try:
        done = subprocess.run(python_calling(module), stdin=subprocess.DEVNULL, capture_output=True, timeout=_SECONDS)
    except subprocess.TimeoutExpired:
        return {"obstacle": f"the GPU driver did not answer in {_SECONDS} s"}
    with contextlib.suppress(ValueError, IndexError):
        return dict(json.loads(done.stdout.splitlines()[-1]))
    reason = done.stderr.decode(errors="replace").strip().splitlines()[-1:] or [f"status {done.returncode}"]
    return {"obstacle": f"asking the GPU driver failed ({reason[0]})"}


def _device(reported: dict[str, Any]) -> Device | None:
    """The catalogue gives the short name and fills in; whatever the driver says wins."""
    for name in (reported["driver_name"], reported["arch"]):
        with contextlib.suppress(UnknownDeviceError):
            known = find_device(name)
            if known.arch == reported["arch"]:
                return replace(known, name=known.name if name != known.arch else reported["driver_name"], **reported)
    if "shared_memory" not in reported:
        return None
    has_tensor_memory = reported["arch"].startswith("sm_") and int(reported["arch"][3:]) // 10 in (10, 11)
    return Device(name=reported["driver_name"], tensor_memory_columns=512 if has_tensor_memory else 0, **reported)
