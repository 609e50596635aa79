"""Claims the kernels that Inductor generates. It calls Triton's compiler itself, and launches them its own way."""

import os
from typing import Any

import torch

from shmemdoctor.hooks.monkeypatches import Monkeypatches
from shmemdoctor.languages.interface import CaptureOptions, Language, LaunchSink
from shmemdoctor.languages.triton.capture import BoundConfig
from shmemdoctor.languages.triton.compat import requests
from shmemdoctor.languages.triton.compat.requests import Request
from shmemdoctor.languages.triton.host import TritonHost
from shmemdoctor.languages.triton.loader import TritonLoader
from shmemdoctor.source import sites

_SETTINGS = {
    "TORCHINDUCTOR_COMPILE_THREADS": "1",  # or it compiles in other processes, out of sight
    "TORCHINDUCTOR_FORCE_DISABLE_CACHES": "1",
    "TORCHINDUCTOR_USE_STATIC_CUDA_LAUNCHER": "0",  # that one bypasses Triton's checks, and cannot load PTX
}


class Inductor(Language):
    name, version = "Inductor", str(torch.__version__)

    def capture(self, patches: Monkeypatches, options: CaptureOptions, sink: LaunchSink) -> None:
        if options.host is None:  # on the virtual GPU, `torch.compile` generates nothing and leaves a gap
            return
        os.environ.update(_SETTINGS, TORCHINDUCTOR_CACHE_DIR=os.path.join(options.folder, "inductor"))
        host = TritonHost(options, sink)

        def claim(request: Request) -> Any:
            if host.is_launching or not any("torch/_inductor" in f.f_code.co_filename for f in sites.frames()):
                return None
            launch = host.by_handle(BoundConfig(host.stand_in(request)))
            candidate = sink.generated(launch, is_choice=_has_alternatives())
            return TritonLoader(options).build(launch.kernel(candidate))

        patches.enter_context(requests.intercept(claim))


def _has_alternatives() -> bool:
    """Tells whether the kernel being compiled is one choice among several, so that Inductor survives its overflow."""
    for frame in sites.frames():
        if frame.f_code.co_filename.endswith(("select_algorithm.py", "autotune_process.py")):
            return True
        if frame.f_code.co_filename.endswith("triton_heuristics.py") and "self" in frame.f_locals:
            configs = getattr(frame.f_locals["self"], "configs", None)
            if configs is None or len(configs) > 1:  # None once it has launchers, and tries to improve on them
                return True
    return False


LANGUAGE = Inductor()
