"""Each Python process that a checked script starts loads this, which notes whether it imports a GPU library."""

import importlib.machinery
import importlib.util
import os
import sys

_GPU_LIBRARIES = ("torch", "triton", "cupy", "jax", "numba.cuda", "cuda", "pycuda")


class _Witness:
    @staticmethod
    def find_spec(name: str, _path: object = None, _target: object = None) -> None:
        if name in _GPU_LIBRARIES and (record := os.environ.get("SHMEMDOCTOR_WITNESS")):
            with open(record, "a") as file:
                file.write(f"{name}\n")


def _load_shadowed() -> None:
    """Loads the user's own sitecustomize, which this one hides."""
    others = [entry for entry in sys.path if entry != os.path.dirname(__file__)]
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize", others)
    if spec and spec.loader:
        spec.loader.exec_module(importlib.util.module_from_spec(spec))


sys.meta_path.insert(0, _Witness())
_load_shadowed()
