"""Joins an error with what the rest of the log says: the GPU, the command and the kernel's plain name."""

import re
from dataclasses import dataclass

from shmemdoctor.logs.evidence import gpus, jobs, symbols
from shmemdoctor.logs.evidence.background import Background
from shmemdoctor.logs.sightings import Sighting
from shmemdoctor.model.device import WITHOUT_OPT_IN
from shmemdoctor.model.finding import Origin

_DYNAMIC_SIZE = re.compile(r"\bshared_?mem ?= ?(\d{5,6})\b")


@dataclass(frozen=True)
class Failure:
    seen: Sighting
    topic: str
    origin: Origin | None
    signature: str | None
    gpus: list[gpus.Gpu]
    """It happened on one of these."""
    job: jobs.Job | None
    healing_failed: bool

    @property
    def kernel(self) -> str | None:
        return self.signature and symbols.name_in(self.signature)

    @property
    def is_amd(self) -> bool:
        if devices := [gpu.device for gpu in self.gpus if gpu.device]:
            return all(device.is_amd for device in devices)
        # TileLang compares with the limit itself only for HIP. On NVIDIA it lets the driver refuse.
        is_hips_check = self.origin == "tilelang" and self.topic == "other" and self.seen.said.available == 65536
        return self.origin == "hip" or self.topic == "lds" or is_hips_check


def failure_of(seen: Sighting, background: Background, demangle: symbols.Demangler) -> Failure:
    said, symbol = seen.said, seen.caller.kernel
    limit = said.available if said.kind == "shared_memory" else None
    culprits = gpus.culprits(background.gpus, gpus.named_in(seen.scene.nearby.splitlines()), limit)
    # Torch and llama.cpp say "CUDA error" on AMD GPUs too.
    is_hip = seen.origin == "cuda" and culprits and all(gpu.device and gpu.device.is_amd for gpu in culprits)
    return Failure(
        seen=seen,
        topic="no_opt_in" if _lacks_opt_in(seen, culprits) else said.topic,
        origin="hip" if is_hip else seen.origin,
        signature=symbol and symbols.signature_of(symbol, demangle),
        gpus=culprits,
        job=jobs.job_behind(seen.scene.frames, background.jobs),
        healing_failed=background.healing_failed,
    )


def _lacks_opt_in(seen: Sighting, culprits: list[gpus.Gpu]) -> bool:
    """Tells whether a launch was held to 48 KiB on a GPU that has room for it."""
    said = seen.said
    if seen.origin not in ("cuda", None):
        return False
    if said.topic == "other" and said.available == WITHOUT_OPT_IN and "static" not in seen.scene.message.lower():
        need = said.required
    elif said.topic == "invalid_argument" and (asked := _DYNAMIC_SIZE.search(seen.scene.nearby)):
        need = None if "max_dynamic" in seen.scene.nearby else int(asked[1])
    else:
        return False
    limits = [gpu.device.shared_memory if gpu.device else 0 for gpu in culprits]
    return bool(need and limits and WITHOUT_OPT_IN < need <= min(limits))
