"""Stands in for the driver of an RTX 4090: Triton compiles and checks its limits as ever; a launch is only noted."""

import hashlib
import os

import triton

from shmemdoctor.devices import find_device
from shmemdoctor.languages.triton.driver import install_driver
from shmemdoctor.system.monkeypatches import Monkeypatches

launches = []
"""Holds each launch's constexprs, stages, bytes and grid, and a digest of the binary that it runs."""


def _launcher(source, metadata):
    names = source.fn.arg_names
    constants = {names[key[0]] if isinstance(key, tuple) else key: value for key, value in source.constants.items()}
    facts = {**constants, "stages": metadata.num_stages, "shared": metadata.shared}
    return lambda *given: launches.append({**facts, "grid": given[:2], "binary": given[4]})


def _load(_name, binary, _shared, _device):
    if os.environ.get("STAND_IN_IS_FULL") and b"swap" in binary:
        raise RuntimeError("Triton Error [CUDA]: out of memory")
    handles = 1, hashlib.sha256(binary).hexdigest()[:8], 0, 0
    return handles if triton.__version__ < "3.4" else (*handles, 1024)


install_driver(Monkeypatches(), find_device(os.environ.get("STAND_IN", "rtx4090")))
vars(triton.runtime.driver.active).update(launcher_cls=_launcher, load_binary=_load, unload_module=lambda _: None)
