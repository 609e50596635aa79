"""Finds out what `shmemdoctor env` shows. Each part is asked separately, so that one failure hides nothing else."""

import contextlib
import importlib.metadata
import os
import platform
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

from packaging.requirements import Requirement

from shmemdoctor.checking import machine
from shmemdoctor.checking.progress import Progress
from shmemdoctor.checking.session import run_tasks
from shmemdoctor.devices import find_device
from shmemdoctor.devices.detection import Detection, detect, torch_build
from shmemdoctor.languages import SELF_TEST
from shmemdoctor.model import Device
from shmemdoctor.options import Options
from shmemdoctor.protocol import Program, Task
from shmemdoctor.store.cache import cache_folder


@dataclass(frozen=True)
class Ability:
    name: str
    available: bool
    detail: str


@dataclass(frozen=True)
class Environment:
    python: str
    system: str
    torch: str | None
    torch_build: str | None
    triton: str | None
    triton_wanted: str | None
    """This is what this torch asks for."""
    triton_matches: bool | None
    driver: str | None
    gpus: tuple[Device, ...]
    cache: str
    cache_bytes: int
    cache_writable: bool
    abilities: tuple[Ability, ...]


def survey() -> Environment:
    detection, build, cache = detect(), torch_build(), cache_folder()
    triton, wanted = _triton_version(), _triton_wanted()
    tests: dict[str, Callable[[], str]] = {
        "measure for NVIDIA GPUs": lambda: _self_test(find_device("a100"), None),
        "measure for AMD GPUs": lambda: _self_test(find_device("mi300x"), None),
        "check in a sandbox": _sandbox_test,
        "execute": lambda: _execution_test(detection),
    }
    with ThreadPoolExecutor() as threads:
        abilities = tuple(threads.map(_ability, tests, tests.values()))
    existing = next(folder for folder in (cache, *cache.parents) if os.path.exists(folder) or folder == folder.parent)
    return Environment(
        python=platform.python_version(),
        system=f"{platform.system()} {platform.release()} {platform.machine()}",
        torch=build.get("__version__"),
        torch_build=_build_name(build),
        triton=triton,
        triton_wanted=str(wanted.specifier) if wanted else None,
        triton_matches=wanted.specifier.contains(triton, prereleases=True) if wanted and triton else None,
        driver=detection.driver,
        gpus=detection.gpus,
        cache=_without_home(str(cache)),
        cache_bytes=machine.size_of(cache),
        cache_writable=existing.is_dir() and os.access(existing, os.W_OK),
        abilities=abilities,
    )


def _ability(name: str, test: Callable[[], str]) -> Ability:
    try:
        return Ability(name, True, test())
    except Exception as error:  # whatever it is, it is the answer
        return Ability(name, False, _without_home(" ".join(str(error).split())))


def _self_test(device: Device, host: Device | None) -> str:
    task = Task("self-test", Program("script", str(SELF_TEST)), device, host=host)
    (run,) = run_tasks([task], Options(timeout=120, sandbox=False), Progress())
    if run.verdict != "fits":
        problems = [launch.problem.message for launch in run.launches if launch.problem]
        raise RuntimeError([*problems, *(gap.message for gap in run.gaps), run.verdict][0])
    return f"a test kernel {'ran on' if host else 'compiled for'} {device.label}"


def _sandbox_test() -> str:
    task = Task("self-test", Program("command", "true"), find_device("a100"))
    (run,) = run_tasks([task], Options(only_captures=True, timeout=120), Progress())
    has_wall = run.sandbox and run.sandbox.protection == "full"
    return f"writes are redirected, {'with' if has_wall else 'without'} Landlock as a wall"


def _execution_test(detection: Detection) -> str:
    if detection.obstacle:
        raise RuntimeError(detection.obstacle)
    return _self_test(detection.gpus[0], detection.gpus[0])


def _triton_version() -> str | None:
    for name in ("triton", "pytorch-triton", "triton-rocm", "pytorch-triton-rocm", "triton-windows"):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            return importlib.metadata.version(name)
    return None


def _triton_wanted() -> Requirement | None:
    with contextlib.suppress(importlib.metadata.PackageNotFoundError, ValueError):
        requirements = map(Requirement, importlib.metadata.requires("torch") or ())
        return next((found for found in requirements if "triton" in found.name), None)
    return None


def _build_name(build: dict[str, Any]) -> str | None:
    if not build:
        return None
    if build.get("hip"):
        return f"ROCm {build['hip']}"
    return f"CUDA {build['cuda']}" if build.get("cuda") else "CPU only"


def _without_home(text: str) -> str:
    home = os.path.expanduser("~")
    return text.replace(f"{home}{os.sep}", f"~{os.sep}") if home != "/" else text
