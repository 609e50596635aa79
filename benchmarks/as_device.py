"""Runs a scenario of launches/ on the local NVIDIA card as if on another GPU, and notes each launch.

as_device.py DEVICE STEM STRETCHES [--fixes FILE] SCRIPT ARGUMENT ...

The program, Triton's launcher and the fixes file all see DEVICE. So the library takes that GPU's branches, and an edit
is admitted by that GPU's compiler and limit, from its entry as it was stored. The card cannot run AMD's binaries, and a
T4's take minutes to build, so for those the launch that results is built as for an RTX 4090.

Whatever overflows is healed. The tensors go to STEM-STRETCH.pt, and the launches or the error to STEM-STRETCH.json.
"""

import argparse
import json
import math
import runpy
import sys
import traceback
from dataclasses import replace
from pathlib import Path

import torch
import triton
from triton.compiler import CompiledKernel
from triton.runtime.autotuner import Autotuner
from triton.runtime.jit import JITFunction

import shmemdoctor
from shmemdoctor.devices import find_device
from shmemdoctor.devices.detection import detect
from shmemdoctor.languages.triton import loader
from shmemdoctor.languages.triton.compiler_shims import Request, target_of
from shmemdoctor.languages.triton.driver import _VirtualDriver
from shmemdoctor.languages.triton.override import is_guarded
from shmemdoctor.system.monkeypatches import Monkeypatches
from shmemdoctor.virtual_gpu.torch_cuda import _facts_of

PORTABLE_OPTIONS = ("num_warps", "num_stages", "maxnreg", "enable_fp_fusion")
patches = Monkeypatches()


def builder_for(device, card, *, is_edited):
    """Returns the GPU whose code is generated, and whose limit decides what is healed."""
    if not device.is_amd and device.capability >= (8, 0):
        return device
    # An edit fits in the device's own code. In other code it may not, so it gets all the card's room.
    return replace(find_device("rtx4090"), shared_memory=(card if is_edited else device).shared_memory)


def pass_for(device, builder):
    """Gives the answers that `check` gave, except while a kernel is compiled or loaded."""
    driver, virtual = triton.runtime.driver.active, _VirtualDriver(device)
    own_target, own_properties = driver.get_current_target, driver.utils.get_device_properties

    def as_builder(work, *arguments, **keywords):
        with Monkeypatches() as meanwhile:
            meanwhile.set(driver, "get_current_target", own_target)
            meanwhile.set(driver.utils, "get_device_properties", own_properties)
            return work(*arguments, **keywords)

    def compile_(original, source, target=None, options=None):
        if target != target_of(builder):
            options = {name: value for name, value in (options or {}).items() if name in PORTABLE_OPTIONS}
        return as_builder(original, source, target=target_of(builder), options=options)

    patches.wrap(triton.compiler, "compile", compile_)
    patches.wrap(CompiledKernel, "_init_handles", as_builder)
    patches.set(driver, "get_current_target", virtual.get_current_target)
    patches.set(driver.utils, "get_device_properties", virtual.get_device_properties)
    properties = _facts_of(device, 1).properties
    patches.set(torch.cuda, "get_device_properties", lambda *_, **__: properties)
    if device.is_amd:
        patches.set(torch.version, "hip", "7.0.0")
        patches.set(torch.version, "cuda", None)


def with_smallest_config(run, tuner, /, *arguments, **keywords):
    """Both sides then choose alike, and compile one config. An edit comes before this, and sees them all."""

    def bulk(config):
        tiles = math.prod(value for value in config.kwargs.values() if type(value) is int)
        return tiles, config.num_stages, -config.num_warps

    with Monkeypatches() as meanwhile:
        meanwhile.set(tuner, "configs", [min(tuner.configs, key=bulk)])
        return run(tuner, *arguments, **keywords)


def note_launches():
    """Returns a list that gets the constexprs and options of each binary that is launched."""
    launches = []

    def run_noted(run, function, /, *arguments, warmup, **keywords):
        kernel = run(function, *arguments, warmup=warmup, **keywords)
        if not warmup:
            is_healed = hasattr(kernel, "healed_from")
            options = keywords if is_healed else kernel.metadata._asdict()  # a heal may have lowered the stages
            setting = {name: options.get(name) for name in PORTABLE_OPTIONS} | Request(kernel.src, None, {}).constants
            state = {"is_edited": is_guarded(function), "is_healed": is_healed}
            launches.append({"kernel": function.__name__, "setting": setting, **state})
        return kernel

    patches.wrap(JITFunction, "run", run_noted)
    return launches


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("device", type=find_device)
    parser.add_argument("stem")
    parser.add_argument("stretches", help="joined by commas")
    parser.add_argument("program", nargs="+")
    parser.add_argument("--fixes")
    options = parser.parse_intermixed_args()

    card = detect().gpus[0]
    builder = builder_for(options.device, card, is_edited=bool(options.fixes))
    torch.cuda.init()
    torch.cuda.device_count()  # this is remembered, and would later be asked of ROCm
    loader.aim_driver(patches, builder)
    loader.assemble_for(patches, card)
    shmemdoctor.heal()
    pass_for(options.device, builder)
    patches.wrap(Autotuner, "run", with_smallest_config)
    launches = note_launches()
    if options.fixes:
        shmemdoctor.apply_fixes(options.fixes)

    script = options.program[0]
    sys.path[0] = str(Path(script).parent)
    for stretch in options.stretches.split(","):
        sys.argv = [*options.program, "--stretch", stretch, "--save", f"{options.stem}-{stretch}.pt"]
        launches.clear()
        try:
            runpy.run_path(script, run_name="__main__")
            result = {"launches": launches}
        except Exception as error:
            traceback.print_exc()
            result = {"error": repr(error)[:300]}
        Path(f"{options.stem}-{stretch}.json").write_text(json.dumps(result, default=str))


if __name__ == "__main__":
    main()
