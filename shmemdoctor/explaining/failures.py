"""Joins an error with what the rest of the log says: the GPU, the command and the kernel's plain name.

Tells which known case an error is. A figure is never evidence, since many kernels need the same bytes.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase

from shmemdoctor.explaining import evidence
from shmemdoctor.explaining import evidence as gpus
from shmemdoctor.explaining.evidence import Background
from shmemdoctor.explaining.sightings import Sighting
from shmemdoctor.known_cases.registry import Case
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
    job: evidence.Job | None
    healing_failed: bool

    @property
    def kernel(self) -> str | None:
        return self.signature and evidence.name_in(self.signature)

    @property
    def is_amd(self) -> bool:
        if devices := [gpu.device for gpu in self.gpus if gpu.device]:
            return all(device.is_amd for device in devices)
        # TileLang compares with the limit itself only for HIP. On NVIDIA it lets the driver refuse.
        is_hips_check = self.origin == "tilelang" and self.topic == "other" and self.seen.said.available == 65536
        return self.origin == "hip" or self.topic == "lds" or is_hips_check


def failure_of(seen: Sighting, background: Background, demangle: evidence.Demangler) -> Failure:
    said, symbol = seen.said, seen.caller.kernel
    limit = said.available if said.kind == "shared_memory" else None
    culprits = gpus.culprits(background.gpus, gpus.named_in(seen.scene.nearby.splitlines()), limit)
    # Torch and llama.cpp say "CUDA error" on AMD GPUs too.
    is_hip = seen.origin == "cuda" and culprits and all(gpu.device and gpu.device.is_amd for gpu in culprits)
    return Failure(
        seen=seen,
        topic="no_opt_in" if _lacks_opt_in(seen, culprits) else said.topic,
        origin="hip" if is_hip else seen.origin,
        signature=symbol and evidence.signature_of(symbol, demangle),
        gpus=culprits,
        job=evidence.job_behind(seen.scene.frames, background.jobs),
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


_ORIGINS = {"triton": ("triton", "inductor", "helion"), "tilelang": ("tilelang",), "cuda": ("cuda",)}


def case_of(failure: Failure, cases: Sequence[Case]) -> Case | None:
    if failure.seen.outcome == "skipped":
        return None
    return next((case for case in cases if _is_case(failure, case)), None)


def _is_case(failure: Failure, case: Case) -> bool:
    signs, scene = case.signs, failure.seen.scene
    if failure.origin and failure.origin not in _ORIGINS[case.kind]:
        return False
    is_of_kind = scene.statement.kind in signs.kinds
    if is_of_kind and case.reported and case.reported.error and case.reported.error.lower() in scene.excerpt.lower():
        return True
    is_kernel = any(fnmatchcase((failure.kernel or "").lower(), name.lower()) for name in signs.kernels)
    is_library = bool(failure.seen.caller.folders & set(signs.libraries))
    archs = [gpu.device.arch for gpu in failure.gpus if gpu.device]
    around = " ".join([scene.nearby, failure.kernel or "", *(frame.path for frame in scene.frames), *archs]).lower()
    has_word = not signs.words or any(word in around for word in signs.words)
    return has_word and (failure.topic in signs.errors or (is_of_kind and (is_kernel or is_library)))
