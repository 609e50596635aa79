"""Joins an error with what the rest of the log says: the GPU, the command, and the known case that it is."""

import functools
import re
from dataclasses import replace
from fnmatch import fnmatchcase

from shmemdoctor.devices import architectures
from shmemdoctor.explaining.background import Background
from shmemdoctor.explaining.gpus import NamedGpu, culprits_of, gpus_in
from shmemdoctor.explaining.jobs import job_behind
from shmemdoctor.explaining.known_errors import TOPICS
from shmemdoctor.explaining.sightings import Sighting, origin_of
from shmemdoctor.explaining.systems import systems_of
from shmemdoctor.known_cases.registry import Case
from shmemdoctor.languages import abilities_of
from shmemdoctor.model.device import GRID_LIMITS, WITHOUT_OPT_IN, Vendor
from shmemdoctor.model.finding import Origin

_NAME_ENDS_TRIED, _MOST_REFERENCES = 16, 16
_PRINTED_GRID = re.compile(
    r"\bgrid=\(\d+, ?(?P<y>\d{1,12}), ?(?P<z>\d{1,12})\)(?:.{0,60}\n?\W{0,4}func_name=(?P<kernel>\w{1,200}))?"
)
_LONGEST_AXIS = GRID_LIMITS[1]
_ASSEMBLERS_REASON = r"\bptxas\b.{0,300}\b(?:error|fatal) +: (?!Ptx assembly aborted)"
_TVMS_RUNTIME = r"set the allowed dynamic shared|CUDALaunch Error|ROCM HIP Error"
# An earlier row wins. Plain TVM may call a kernel main_kernel too, and an old TileLang raises TVMError.
_MAKERS: tuple[tuple[Origin, str], ...] = (
    ("tilelang", r"(?i:tile-?lang)|memory size to \d+ with error"),
    ("cuda", r"(?i:\bmlc|\bbitblas)|(?:-packages|python)[/\\]+tvm[/\\]|\btvm\.(?:rela[xy]|compile|build)|\brelax\."),
    ("tilelang", r"func_name=main_kernel"),
    ("cuda", r"TVMError|libtvm(?!_ffi)|(?<!3rdparty)/tvm/src/"),
)
_VENDORS: dict[Vendor, str] = {
    "nvidia": r"backends[/\\]+nvidia|Error \[CUDA\]|\bptxas\b|\+cu1\d\d\b|platform cuda|/(?:content|kaggle)/\S+\.py|"
    r"--runtime[= ]nvidia",
    "amd": r"backends[/\\]+amd|Error \[HIP\]|\bHIP [Ee]rror|\bhipError|\+rocm\d|platform rocm|/opt/rocm|\baiter/",
}
_DYNAMIC_SIZE = re.compile(r"\bshared_?mem ?= ?(\d{5,6})\b")


class Failure:
    """Holds an error with what the whole log adds to it. It happened on one of `gpus`."""

    def __init__(self, seen: Sighting, background: Background) -> None:
        self.seen, self.background = _with_its_grid(seen), background
        symbol = self.seen.caller.kernel
        self.signature = symbol and _signature_of(symbol)
        self.kernel = self.signature and _name_in(self.signature)
        self.job = job_behind(seen.frames, background.jobs)
        self.systems = systems_of(seen, background)
        self._limit = seen.said.available if seen.said.kind == "shared_memory" else None
        self.gpus = culprits_of(background.gpus, gpus_in(seen.nearby.splitlines()), self._limit)
        self.devices = [gpu.device for gpu in self.gpus if gpu.device]
        self.origin = origin_of(seen)
        self.is_tvm, self.may_be_tvm = False, False
        if re.search(_TVMS_RUNTIME, seen.message):
            self._tell_tvm_from_tilelang()
        self.vendors = self._vendors()
        self.vendor: Vendor = "nvidia" if "nvidia" in self.vendors else "amd"
        if self.origin == "cuda" and self.vendor == "amd":
            self.origin = "hip"  # torch and llama.cpp say "CUDA error" on AMD GPUs too
        self.abilities = abilities_of(self.origin or "")
        self.topic = self._topic()

    @property
    def is_librarys_guard(self) -> bool:
        """Tells whether a library has compared the sizes itself, and refused before any launch."""
        is_own_error = re.search(r"\b(?:Value|Assertion|NotImplemented)Error", self.seen.message)
        return self.topic == "other" and bool(is_own_error)

    def _tell_tvm_from_tilelang(self) -> None:
        """TileLang has TVM inside, and so do MLC and others. Only what surrounds the error tells them apart."""
        for find in (functools.partial(re.search, string=self.seen.context), self.background.find):
            if origin := next((origin for origin, sign in _MAKERS if find(sign)), None):
                self.origin, self.is_tvm = origin, origin == "cuda"
                return
        self.may_be_tvm = True

    def _vendors(self) -> set[Vendor]:
        """Returns those that may have made the GPU."""
        said = self.seen.said
        if self.devices:
            return {device.vendor for device in self.devices}
        # TileLang compares with the limit itself only for HIP. On NVIDIA it lets the driver refuse.
        is_hips_check = self.origin == "tilelang" and said.topic == "other" and said.available == 65536
        if self.origin == "hip" or said.topic == "lds" or is_hips_check:
            return {"amd"}
        with_limit = {device.vendor for device in architectures() if device.shared_memory == self._limit}
        if len(with_limit) == 1:
            return with_limit
        near = {vendor for vendor, sign in _VENDORS.items() if re.search(sign, self.seen.context)}
        shown = near or {vendor for vendor, sign in _VENDORS.items() if self.background.find(sign)}
        return shown if len(shown) == 1 else with_limit or {"nvidia"}

    def _topic(self) -> str:
        """Returns the error's topic, made narrower by what else is known."""
        seen, topic = self.seen, self.seen.said.topic
        if self.origin in ("cuda", None) and _lacks_opt_in(seen, self.gpus):
            return "no_opt_in"
        if topic == "assembler" and re.search(_ASSEMBLERS_REASON, seen.nearby):
            return "compiler_crash"
        if topic == "assembler" and self.devices and all(device.capability < (8, 0) for device in self.devices):
            return "assembler_before_bf16"
        if topic == "invalid_argument" and (self.is_tvm or self.may_be_tvm or self.origin in ("tilelang", "cute")):
            return "refused_launch"
        if topic == "invalid_argument" and self.origin == "inductor" and "driver error" in seen.message:
            topic = "grid"  # these are the words of Inductor's static launcher
        return f"{topic}_on_amd" if self.vendor == "amd" and f"{topic}_on_amd" in TOPICS else topic


def _with_its_grid(seen: Sighting) -> Sighting:
    """TVM prints the grid and the kernel below its error, which may settle the cause."""
    found = seen.said.kind == "unclear" and _PRINTED_GRID.search(seen.nearby)
    blocks = max(int(found["y"]), int(found["z"])) if found else 0
    if not found or blocks <= _LONGEST_AXIS:
        return seen
    said = seen.said._replace(topic="long_grid", required=blocks, available=_LONGEST_AXIS, kernel=found["kernel"])
    return replace(seen, said=said)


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
