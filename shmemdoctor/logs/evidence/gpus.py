"""Finds the GPU that an error happened on, among those that the log names."""

import contextlib
import functools
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from shmemdoctor.devices import architectures, find_device
from shmemdoctor.errors import UnknownDeviceError
from shmemdoctor.model import Device
from shmemdoctor.model.device import WITHOUT_OPT_IN

_REST = r"(?:[ _](?!On\b|Off\b|WDDM|TCC|CUDA|VRAM|\d\d?G\b)(?:[A-Z\d][A-Za-z\d+-]{0,20}|ti\b)){0,6}"
_BRANDED = re.compile(rf"(?<![A-Za-z])(?:NVIDIA|Tesla|Quadro|GeForce|(?:AMD[ _])?(?:Instinct|Radeon)){_REST}")
_SERIES = r"(?i:[RG]TX ?(?:PRO )?A?)|RX ?|MI|G?[ABH]|[LTVP]"
_BARE = re.compile(
    rf"(?<![\w/.-])(?:\dx)?((?:(?:{_SERIES})\d{{1,4}}(?: ?(?i:ti)|[A-Z])?|Xavier|Orin)(?!\w|\.\w){_REST})"
)
_MODEL = re.compile(r"\d|TITAN|Orin|Thor|Spark|Xavier")
_LABEL = re.compile(
    r"\b(?:GPUs?|device(?:[ _]name)?|hardware)(?: ?#?[\d,]+)?(?: models and configuration)? *[:=]", re.I
)
_ARCH = re.compile(
    r"(?<![\w/.])(?<!::)(?P<name>sm_?\d{2,3}[af]?|gfx\d{2,3}[\da])(?!\w|\.\w)|"
    r"(?:compute|cuda)[ _]capability\W{1,5}(?P<major>\d{1,2})(?:\.|, ?)(?P<minor>\d)\b|\bcuda:(?P<number>\d{2,3})\b",
    re.IGNORECASE,
)
_REQUIREMENT = re.compile(r">=|or (?:higher|newer|later|above)|\brequires? (?:\w+ ){0,2}(?:sm|compute)|arch_list", re.I)
_MOST_NAMES = 24


@dataclass(frozen=True)
class Gpu:
    name: str
    """This is how the log writes it."""
    device: Device | None
    source: Literal["product", "architecture", "passing"]
    """A name without a maker or a label may be said in passing, as in "tuned for H100"."""


def option_for(device: Device) -> str:
    """Returns a name that `--device` takes, and if possible one that needs no quotes."""
    short = device.name.lower().replace(" ", "")
    return short if _lookup(short) else device.name


def named_in(lines: Iterable[str]) -> list[Gpu]:
    names: dict[tuple[str, Literal["product", "architecture", "passing"]], bool] = {}
    for line in (line[:1000] for line in lines):
        is_labelled = bool(_LABEL.search(line))
        branded = [name for name in _BRANDED.findall(line) if _MODEL.search(name)]
        names |= {(name, "product"): is_labelled for name in branded}
        if not branded:
            names |= {(name, "product" if is_labelled else "passing"): False for name in _BARE.findall(line)}
        # A line with several architectures lists what a build supports.
        if len(found := set(_architectures_in(line))) == 1 and not _REQUIREMENT.search(line):
            names[found.pop(), "architecture"] = False
    gpus = []
    for name, source in sorted(names, key=lambda key: key[1] == "passing")[:_MOST_NAMES]:
        known_as, device = _resolved(name)
        if device or names[name, source]:
            gpus.append(Gpu(known_as, device, source))
    return gpus


def culprits(in_log: Sequence[Gpu], near_error: Sequence[Gpu], limit: int | None) -> list[Gpu]:
    """Returns the different GPUs that the error may have happened on. `limit` is the shared memory that it gives."""
    is_telling = limit != WITHOUT_OPT_IN and any(device.shared_memory == limit for device in architectures())

    def possible(gpus: Sequence[Gpu], source: str) -> list[Gpu]:
        fitting: dict[str, Gpu] = {}
        for gpu in (gpu for gpu in gpus if gpu.source == source):
            if not (is_telling and gpu.device) or gpu.device.shared_memory == limit:
                fitting.setdefault(gpu.device.name if gpu.device else gpu.name, gpu)
        return list(fitting.values())

    products = possible(near_error, "product") or possible(in_log, "product")
    compiled_for = possible(near_error, "architecture")
    targets = compiled_for or possible(in_log, "architecture")
    if len(products) == len(targets) == 1 and products[0].device is None:
        return [Gpu(products[0].name, targets[0].device, "product")]
    archs = {gpu.device.arch for gpu in compiled_for if gpu.device}
    agreeing = [gpu for gpu in products if gpu.device and gpu.device.arch in archs]
    if found := agreeing or (products if len(products) == 1 and is_telling else compiled_for) or products or targets:
        return found
    return possible([*near_error, *in_log], "passing") if is_telling else []


def _architectures_in(line: str) -> Iterator[str]:
    for found in _ARCH.finditer(line):
        if found["name"]:
            yield re.sub(r"^sm_?", "sm_", found["name"].lower())
        else:
            yield f"sm_{found['number'] or found['major'] + found['minor']}"


@functools.lru_cache(maxsize=256)
def _resolved(name: str) -> tuple[str, Device | None]:
    """Drops words from the end until the catalogue knows the rest. "H20-3e" is an H20, and keeps its suffix."""
    name = name if name.startswith("sm_") else name.replace("_", " ")
    for end in reversed([found.end() for found in re.finditer(r"[^ -]+", name)]):
        if _MODEL.search(name[:end]) and (device := _lookup(name[:end])):
            return name[:end] + name[end:].split(" ")[0], device
    return name, None


def _lookup(name: str) -> Device | None:
    with contextlib.suppress(UnknownDeviceError):
        return find_device(name)
    return None
