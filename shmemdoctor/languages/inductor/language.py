"""Kernels that `torch.compile` generates. Inductor calls the compiler itself, and launches them its own way."""

import os
import sys
from types import FrameType

_SETTINGS = {
    "TORCHINDUCTOR_COMPILE_THREADS": "1",  # or it compiles in other processes, out of sight
    "TORCHINDUCTOR_FORCE_DISABLE_CACHES": "1",
    "TORCHINDUCTOR_USE_STATIC_CUDA_LAUNCHER": "0",  # that one bypasses Triton's checks, and cannot load PTX
}


def configure(folder: str) -> None:
    os.environ.update(_SETTINGS, TORCHINDUCTOR_CACHE_DIR=os.path.join(folder, "inductor"))


def is_compiling() -> bool:
    return any("torch/_inductor" in frame.f_code.co_filename for frame in _stack())


def has_alternatives() -> bool:
    """Whether the kernel being compiled is one choice among several, so that Inductor survives its overflow."""
    for frame in _stack():
        if frame.f_code.co_filename.endswith(("select_algorithm.py", "autotune_process.py")):
            return True
        if frame.f_code.co_filename.endswith("triton_heuristics.py") and "self" in frame.f_locals:
            configs = getattr(frame.f_locals["self"], "configs", None)
            if configs is None or len(configs) > 1:  # None once it has launchers, and tries to improve on them
                return True
    return False


def _stack() -> list[FrameType]:
    stack, frame = [], sys._getframe(1).f_back
    while frame:
        stack.append(frame)
        frame = frame.f_back
    return stack
