"""Joins an error with what the rest of the log says: the GPU, the command, and the known case that it is."""

import re
from fnmatch import fnmatchcase

from shmemdoctor.explaining.background import Background
from shmemdoctor.explaining.gpus import NamedGpu, culprits_of, gpus_in
from shmemdoctor.explaining.jobs import job_behind
from shmemdoctor.explaining.sightings import Sighting, origin_of
from shmemdoctor.known_cases.registry import Case
from shmemdoctor.languages import abilities_of
from shmemdoctor.model.device import WITHOUT_OPT_IN, Vendor

_NAME_ENDS_TRIED, _MOST_REFERENCES = 16, 16
_DYNAMIC_SIZE = re.compile(r"\bshared_?mem ?= ?(\d{5,6})\b")


class Failure:
    """Holds an error with what the whole log adds to it. It happened on one of `gpus`."""

    def __init__(self, seen: Sighting, background: Background) -> None:
        said, symbol = seen.said, seen.caller.kernel
        self.seen, self.background = seen, background
        self.signature = symbol and _signature_of(symbol)
        self.kernel = self.signature and _name_in(self.signature)
        self.job = job_behind(seen.frames, background.jobs)
        limit = said.available if said.kind == "shared_memory" else None
        self.gpus = culprits_of(background.gpus, gpus_in(seen.nearby.splitlines()), limit)
        self.devices = [gpu.device for gpu in self.gpus if gpu.device]
        self.origin = origin_of(seen)
        self.topic = "no_opt_in" if self.origin in ("cuda", None) and _lacks_opt_in(seen, self.gpus) else said.topic
        if self.origin == "cuda" and self.gpus and all(gpu.device and gpu.device.is_amd for gpu in self.gpus):
            self.origin = "hip"  # torch and llama.cpp say "CUDA error" on AMD GPUs too
        self.abilities = abilities_of(self.origin or "")

    @property
    def vendor(self) -> Vendor:
        if self.devices:
            return "amd" if all(device.is_amd for device in self.devices) else "nvidia"
        # TileLang compares with the limit itself only for HIP. On NVIDIA it lets the driver refuse.
        is_hips_check = self.origin == "tilelang" and self.topic == "other" and self.seen.said.available == 65536
        return "amd" if self.origin == "hip" or self.topic == "lds" or is_hips_check else "nvidia"


def _lacks_opt_in(seen: Sighting, culprits: list[NamedGpu]) -> bool:
    """Tells whether a launch was held to 48 KiB on a GPU that has room for it."""
    said = seen.said
    if said.topic == "other" and said.available == WITHOUT_OPT_IN and "static" not in seen.message.lower():
        need = said.required
    elif said.topic == "invalid_argument" and "max_dynamic" not in seen.nearby:
        asked = _DYNAMIC_SIZE.search(seen.nearby)
        need = int(asked[1]) if asked else None
    else:
        return False
    limits = [gpu.device.shared_memory if gpu.device else 0 for gpu in culprits]
    return bool(need and limits and WITHOUT_OPT_IN < need <= min(limits))


def is_case(failure: Failure, case: Case) -> bool:
    """Tells whether a failure is this known case. A figure is no evidence, since many kernels need the same bytes."""
    signs, seen = case.signs, failure.seen
    language = "triton" if failure.abilities.compiles_with_triton else failure.origin
    if seen.outcome == "skipped" or language not in (None, case.kind):
        return False
    is_of_kind = seen.said.kind in signs.kinds
    if is_of_kind and case.reported and case.reported.error and case.reported.error.lower() in seen.excerpt.lower():
        return True
    is_kernel = any(fnmatchcase((failure.kernel or "").lower(), name.lower()) for name in signs.kernels)
    is_library = bool(seen.caller.folders & set(signs.libraries))
    archs = [device.arch for device in failure.devices]
    around = " ".join([seen.nearby, failure.kernel or "", *(frame.path for frame in seen.frames), *archs]).lower()
    has_word = not signs.words or any(word in around for word in signs.words)
    return has_word and (failure.topic in signs.errors or (is_of_kind and (is_kernel or is_library)))


def _signature_of(symbol: str) -> str:
    """Gives a C++ symbol the name that its author wrote."""
    if not symbol.startswith("_Z") or not symbol.isascii():
        return symbol
    from shmemdoctor.cuda.binaries import demangled  # few logs have a C++ name

    # A symbol that was cut short, or is too long for the library, still has its name before its template arguments.
    heads = [symbol[: found.start()] for found in re.finditer("[IEP]", symbol)][:_NAME_ENDS_TRIED]
    attempts = [f"{head}E" for head in heads] if symbol.startswith("_ZN") else heads
    # Each reference to an earlier type can double the text, and the library sets no bound.
    if len(re.findall(r"[ST][\dA-Z]{0,2}_", symbol)) <= _MOST_REFERENCES:
        attempts.insert(0, symbol)
    for attempt in attempts:
        plain = demangled(attempt)
        if plain != attempt:
            return plain
    return symbol


def _name_in(signature: str) -> str:
    """Leaves out the return type, the template arguments and the parameters."""
    text, count = re.sub(r"\(anonymous namespace\)::|\[abi:[^\]]*\]", "", signature), 1
    while count:
        text, count = re.subn(r"<[^<>]*>|\([^()]*\)(?: const)?", "", text)
    return text.split()[-1] if text.strip() else signature
