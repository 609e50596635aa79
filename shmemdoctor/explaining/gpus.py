"""Finds the GPUs that a log names, and those among them on which an error may have happened."""

import contextlib
import functools
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal

from shmemdoctor.devices import architectures, find_device
from shmemdoctor.errors import UnknownDeviceError
from shmemdoctor.model.device import WITHOUT_OPT_IN, Device

_Source = Literal["product", "architecture", "typed", "passing"]

_REST = r"(?:[ _](?!On\b|Off\b|WDDM|TCC|CUDA|VRAM|\d\d?G\b)(?:[A-Z\d][A-Za-z\d+-]{0,20}|ti\b)){0,6}"
_BRANDED = re.compile(rf"(?<![A-Za-z])(?:NVIDIA|Tesla|Quadro|GeForce|(?:AMD[ _])?(?:Instinct|Radeon)){_REST}")
_SERIES = r"(?i:[RG]TX ?(?:PRO )?A?)|RX ?|MI|G?[ABH]|[LTVP]"
_BARE = re.compile(
    rf"(?<![\w/.-])(?:\dx)?((?:(?:{_SERIES})\d{{1,4}}(?: ?(?i:ti)|[A-Z])?|Xavier|Orin)(?!\w|\.\w){_REST})"
)
# People type "5070ti", "rtx3080ti", "2080ti22g", "7900xtx" and "my 4090". A number with no such sign is not a GPU.
_NUMBER = r"(?:[1-5]0[5-9]0|16[56]0|[679][06-9][0-7]0)"
_SUFFIX = r"[ -]?(?:ti ?super|ti|super|xtx|xt|gre|(?<=090)d)"
_OWNED = "|".join(rf"(?<=\b{words})" for words in ("my ", "on a ", "on an ", "have a ", "using a ", "GPU: ", "gpu:"))
_TYPED = re.compile(
    rf"(?<![a-z\d_/.=-])(?:[1-8] ?[x*] ?)?("
    rf"(?:[rg]tx|rx)[ _-]?{_NUMBER}(?:{_SUFFIX})?|{_NUMBER}{_SUFFIX}|(?<=x)[345]090|DGX Spark|"
    r"(?:(?<=[1-8]x)|(?<=[1-8]x ))[abhv][128]00|l40s|mi[23]\d\dx|"
    rf"(?:{_OWNED})(?:{_NUMBER}|(?:mi|g?[abh]|[ltv])\d{{1,4}}[a-z]?)"
    r")(?:\d\dgb?)?(?![a-z\d_]|\.\d)",
    re.IGNORECASE | re.ASCII,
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
_REMARK = re.compile(r"(?:tuned|optimi[sz]ed|tested|works|fine) (?:for|on)|such as|e\.g\.|or newer", re.I)
_MOST_NAMES = 24


@dataclass(frozen=True)
class NamedGpu:
    name: str
    """This is how the log writes it."""
    device: Device | None
    source: _Source
    """A name without a maker or a label may be said in passing, as in "tuned for H100"."""


def option_for(device: Device) -> str:
    """Returns a name that `--device` takes, and if possible one that needs no quotes."""
    short = device.name.lower().replace(" ", "")
    return short if _lookup(short) else device.name


def gpus_in(lines: Iterable[str]) -> list[NamedGpu]:
    names: dict[tuple[str, _Source], bool] = {}
    for line in (line[:1000] for line in lines):
        is_labelled = bool(_LABEL.search(line))
        branded = [name for name in _BRANDED.findall(line) if _MODEL.search(name)]
        names |= {(name, "product"): is_labelled for name in branded}
        if not branded:
            names |= {(name, "product" if is_labelled else "passing"): False for name in _BARE.findall(line)}
            source: _Source = "passing" if _REMARK.search(line) else "typed"
            names |= {(name, "product" if is_labelled else source): False for name in _TYPED.findall(line)}
        # A line with several architectures lists what a build supports.
        found = set(map(_architecture_of, _ARCH.finditer(line)))
        if len(found) == 1 and not _REQUIREMENT.search(line):
            names[found.pop(), "architecture"] = False
    gpus = []
    for name, source in sorted(names, key=lambda key: key[1] == "passing")[:_MOST_NAMES]:
        known_as, device = _resolved(name)
        if device or names[name, source]:
            gpus.append(NamedGpu(known_as, device, source))
    return gpus


def culprits_of(in_log: Sequence[NamedGpu], near_error: Sequence[NamedGpu], limit: int | None) -> list[NamedGpu]:
    """Returns the different GPUs that the error may have happened on. `limit` is the shared memory that it gives."""
    is_telling = limit != WITHOUT_OPT_IN and any(device.shared_memory == limit for device in architectures())

    def possible(gpus: Sequence[NamedGpu], source: _Source) -> list[NamedGpu]:
        fitting: dict[str, NamedGpu] = {}
        for gpu in (gpu for gpu in gpus if gpu.source == source):
            if not (is_telling and gpu.device) or gpu.device.shared_memory == limit:
                fitting.setdefault(gpu.device.name if gpu.device else gpu.name, gpu)
        return list(fitting.values())

    products = possible(near_error, "product") or possible(in_log, "product")
    compiled_for = possible(near_error, "architecture")
    targets = compiled_for or possible(in_log, "architecture")
    if len(products) == len(targets) == 1 and products[0].device is None:
        return [NamedGpu(products[0].name, targets[0].device, "product")]
    archs = {gpu.device.arch for gpu in compiled_for if gpu.device}
    agreeing = [gpu for gpu in products if gpu.device and gpu.device.arch in archs]
    likeliest = products if len(products) == 1 and is_telling else compiled_for
    if found := agreeing or likeliest or products or targets or possible([*near_error, *in_log], "typed"):
        return found
    return possible([*near_error, *in_log], "passing") if is_telling else []


def _architecture_of(found: re.Match[str]) -> str:
    if found["name"]:
        return re.sub(r"^sm_?", "sm_", found["name"].lower())
    return f"sm_{found['number'] or found['major'] + found['minor']}"


@functools.lru_cache(maxsize=256)
def _resolved(name: str) -> tuple[str, Device | None]:
    """Drops words from the end until the catalogue knows the rest. "H20-3e" is an H20, and keeps its suffix."""
    name = name if name.startswith("sm_") else name.replace("_", " ")
    for end in reversed([found.end() for found in re.finditer(r"[^ -]+", name)]):
        device = _MODEL.search(name[:end]) and _lookup(name[:end])
        if device:
            return name[:end] + name[end:].split(" ")[0], device
    return name, None


def _lookup(name: str) -> Device | None:
    with contextlib.suppress(UnknownDeviceError):
        return find_device(name)
    return None
