"""Stands in for the driver of an RTX 4090: Triton compiles and checks its limits as ever; a launch is only noted."""

import hashlib
import os

import triton

from shmemdoctor.analysis.verdicts import max_threads
from shmemdoctor.devices import find_device
from shmemdoctor.languages.triton.buffers import nvidia_usage
from shmemdoctor.languages.triton.driver import install_driver
from shmemdoctor.system.monkeypatches import Monkeypatches

launches = []
"""Holds each launch's constexprs, stages, bytes and grid, and a digest of the binary that it runs."""
_gpu = find_device(os.environ.get("STAND_IN", "rtx4090"))
_most_threads = {}


def _launcher(source, metadata):
    names = source.fn.arg_names
    constants = {names[key[0]] if isinstance(key, tuple) else key: value for key, value in source.constants.items()}
    facts = {**constants, "stages": metadata.num_stages, "shared": metadata.shared}

    def launch(*given):
        if min(given[:3]) > 0 and max(given[1:3]) > 65535:
            raise RuntimeError("Triton Error [CUDA]: invalid argument")
        if metadata.num_warps * 32 > _most_threads[given[4]]:
            raise RuntimeError("Triton Error [CUDA]: too many resources requested for launch")
        launches.append({**facts, "grid": given[:2], "binary": given[4]})

    return launch


def _load(_name, binary, _shared, _device):
    if os.environ.get("STAND_IN_IS_FULL") and b"swap" in binary:
        raise RuntimeError("Triton Error [CUDA]: out of memory")
    function = hashlib.sha256(binary).hexdigest()[:8]
    registers = nvidia_usage(binary)[0] if os.environ.get("STAND_IN_COUNTS_REGISTERS") else 0
    _most_threads[function] = max_threads(registers, _gpu)
    handles = 1, function, registers, 0
    return handles if triton.__version__ < "3.4" else (*handles, _most_threads[function])


install_driver(Monkeypatches(), _gpu)
vars(triton.runtime.driver.active).update(launcher_cls=_launcher, load_binary=_load, unload_module=lambda _: None)
