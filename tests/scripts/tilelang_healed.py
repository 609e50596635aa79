"""Heals TileLang's kernels on a stand-in for an RTX 4090, which refuses what is too large and notes the rest."""

import contextlib
import json
import sys
import tempfile
import types

import torch

import shmemdoctor
from shmemdoctor import languages
from shmemdoctor.devices import find_device
from shmemdoctor.languages.interface import CaptureOptions
from shmemdoctor.model import Excess
from shmemdoctor.source.sites import Sites
from shmemdoctor.system.monkeypatches import Monkeypatches

DEVICE = find_device("rtx4090")
launches, known, backend = [], {}, "tvm_ffi"


def need_of(compilation):
    if compilation.key not in known:
        known[compilation.key] = compilation.measure("allocation", "").shared
    return known[compilation.key]


def launched(launch):
    needs = [need_of(config) for config in launch.configs]
    if min(needs) > DEVICE.shared_memory and backend == "nvrtc":
        raise RuntimeError(f"Failed to set max dynamic shared memory size to {min(needs)} for kernel gemm_kernel: 1")
    if min(needs) > DEVICE.shared_memory:
        raise launch.overflow_error(Excess("shared_memory", min(needs), DEVICE.shared_memory))
    launches.append(needs)


def build(original, *arguments):
    adapter = original(*arguments)
    if backend == "cython" and (need := need_of(adapter.compilation)) > DEVICE.shared_memory:
        raise RuntimeError(f"Initialization failed: Failed to set the allowed dynamic shared memory size to {need}")
    return adapter


on_any_device = torch.empty
torch.empty = lambda *shape, **options: on_any_device(*shape, **{**options, "device": "cpu"})
torch.cuda.current_device = lambda: 0
torch.cuda.is_available = lambda: "tiled" in sys.modules and hasattr(sys.modules["tiled"], "halves")
torch.cuda.get_device_capability = lambda *_: DEVICE.capability
torch.cuda.get_device_properties = lambda *_: types.SimpleNamespace(
    shared_memory_per_block_optin=DEVICE.shared_memory, major=8, minor=9, name=DEVICE.name
)
sink = types.SimpleNamespace(launched=launched, loaded=launched, blame=contextlib.nullcontext)
with tempfile.TemporaryDirectory() as folder, Monkeypatches() as patches:
    languages.load_all()["tilelang"].capture(patches, CaptureOptions(DEVICE, Sites("."), folder, ""), sink)
    import tilelang
    from tiled import product

    patches.wrap(tilelang.JITKernel, "_compile_and_create_adapter", build)
    shmemdoctor.heal(write_fixes="fixes.toml")
    a, b = torch.ones(128, 1024, dtype=torch.half), torch.ones(1024, 1024, dtype=torch.half)
    kernel = product(1024, depth=128, stages=5)
    kernel(a, b), kernel(a, b)
    tilelang.autotune(configs=[{"depth": 256, "stages": 3}, {"depth": 64, "stages": 8}])(product)(1024)
    try:
        product(1024, depth=512, stages=2)(a, b)
    except Exception as error:
        launches.append(str(error))
    # These spell the same calls in other ways, since TileLang keeps the kernel of each.
    backend = "nvrtc"
    product(1024, 64, depth=128, stages=5)(a, b)
    backend = "cython"
    product(1024, 64, 128, stages=5)(a, b)
    tilelang.autotune(configs=[{"depth": 64, "stages": 8}])(product)(1024, 64)
print(json.dumps(launches))
