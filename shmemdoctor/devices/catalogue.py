"""Looks up the devices of catalogue.json by the names that a user gives. A name that leaves doubt is refused.

The many ways to write a GPU's name are reduced to one key. Only words known to leave the architecture unchanged are
dropped. An unknown word stays in the key, which then matches nothing: a refusal is better than a wrong GPU.
"""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from difflib import get_close_matches
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from shmemdoctor.errors import UnknownDeviceError
from shmemdoctor.model.device import Device

PATH = Path(__file__).with_name("catalogue.json")
COMMON = ("T4", "A100", "RTX 3090", "RTX 4090", "H100", "B200", "RTX 5090", "MI300X")

_ARCH = r"""
    (?:sm|compute|cc)[\s_-]*(?P<number>\d+)[af]?
  | (?:(?:sm|cc|compute(?:\ capability)?)[\s_-]*)?(?P<major>\d+)\.(?P<minor>\d)[af]?(?:\+ptx)?
  | gfx[\s_-]*(?P<gfx>[0-9a-f]+)(?::(?:sramecc|xnack)[+-]?)*
"""
_NVIDIA = r"nvidia|geforce|tesla|\bgrid\b"
_AMD = r"\bamd|radeon|instinct"
_GENERATION = r"pascal|volta|turing|ampere|ada(?: ?lovelace)?|lovelace|hopper|blackwell|[cr]dna ?\d(?: 5\b)?"

# Applied in this order, to lower-case words with single spaces between them.
_NOISE = (
    r"\b(?:mig )?(?:\dc )?\dg \d+gb(?: me)?\b|\bmig\b",
    r"^\d{1,2} ?x ?| x ?\d{1,2}$",  # a count: 8xH100, T4 x2
    r"(?<!\d)\d{1,3} ?gi?b\b| \d{1,3}g\b",  # memory; a bare G needs the space, or it would eat the A10G
    r"(?:sxm\d?|pci ?e|nvl(?:ink|\d*)|hbm\d?e?|oam|laptop|mobile|max ?q|generation)(?![a-z])",
    r"\b(?:ac|accelerator|active|design|dev(?:eloper)? ?kit|dgxs|dual slot|edition|fe|fhhl|founders|gen|gpu|graphics"
    r"|hf|hgx|lhr|ls|nvgpu|oc|oem|r|server|sff|superchip|tensor core|tm|vf|with|workstation)\b",
    r"(?<=\w) +(?:\d{1,2}[abcq]|16|24|32|40|48|80|94|96|141) *$",  # a vGPU profile, or memory without its unit
)
_GROUPS = ("local", "common", "all")
_MOST_SUGGESTIONS = 4


class Spelling(NamedTuple):
    """Describes what a name says. The parts beside the key are empty unless the name has them."""

    key: str
    """The key is the model alone, such as `rtx4090`."""
    vendors: frozenset[str]
    generations: frozenset[str]


@cache
def products() -> tuple[Device, ...]:
    """Returns every product, ordered by architecture."""
    entries = {entry["name"]: entry for entry in _data()["products"]}
    devices = []
    for name, entry in entries.items():
        architecture = _data()["architectures"][entry["arch"]]
        figures = architecture["limits"] | architecture.get("rates", {})
        nominal = entries[architecture["representative"]] | entry
        devices.append(
            Device(
                name=name,
                arch=entry["arch"],
                driver_name=entry["driver_name"],
                multiprocessors=nominal["multiprocessors"],
                memory=nominal["memory_gib"] * 2**30,
                **{field: figure["value"] for field, figure in figures.items()},
            )
        )
    return tuple(devices)


def representatives() -> tuple[Device, ...]:
    """Returns one product for each architecture."""
    return _named(*(entry["representative"] for entry in _data()["architectures"].values()))


def architectures() -> tuple[Device, ...]:
    """Returns every architecture, named `sm_89` or `gfx942`. To a script it looks like its representative."""
    return tuple(replace(device, name=device.arch) for device in representatives())


def relatives() -> tuple[Device, ...]:
    """Returns the architectures that have no listed product, each with the limits of a close one."""
    entries = _data()["architectures"]
    pairs = ((device, arch) for device in architectures() for arch in entries[device.arch].get("relatives", ()))
    return tuple(replace(device, name=arch, arch=arch) for device, arch in pairs)


def common_devices() -> tuple[Device, ...]:
    """Returns the products that `common` stands for."""
    return _named(*COMMON)


def examples_of(archs: Collection[str]) -> list[Device]:
    """Returns a product for each architecture. AMD has many in one family, so its most common stands for the rest."""
    counts = Counter(device.arch for device in products())
    families: defaultdict[str, list[Device]] = defaultdict(list)
    for device in representatives():
        if device.arch in archs:
            families[device.arch[:-1] if device.is_amd else device.arch].append(device)
    return [max(family, key=lambda device: counts[device.arch]) for family in families.values()]


def aliases(device: Device) -> tuple[str, ...]:
    """Returns other names of a product or an architecture, where no rule could derive them."""
    return tuple(_entry_of(device).get("aliases", ()))


def _entry_of(device: Device) -> dict[str, Any]:
    entries = _data()["architectures"] | {entry["name"]: entry for entry in _data()["products"]}
    return dict(entries.get(device.name, {}))


def _named(*names: str) -> tuple[Device, ...]:
    by_name = {device.name: device for device in products()}
    return tuple(by_name[name] for name in names)


@cache
def _data() -> dict[str, Any]:
    data: dict[str, Any] = json.loads(PATH.read_text(encoding="utf-8"))
    return data


def parse_arch(name: str) -> str | None:
    """Returns the canonical form of an architecture's name, known or not; None if `name` is not shaped like one."""
    match = re.fullmatch(_ARCH, name.strip().lower(), re.VERBOSE)
    if match is None:
        return None
    if match["gfx"]:
        return f"gfx{match['gfx']}"
    return f"sm_{match['number'] or match['major'] + match['minor']}"


def parse_name(name: str) -> Spelling:
    """Splits a product's or a generation's name into the parts that identify a GPU."""
    text = " ".join(re.findall(r"[^\W_]+", name.lower()))
    # What `nvidia-smi -L` adds goes first, since a hexadecimal UUID can spell "ada".
    text = re.sub(r"^gpu \d+ | uuid .*", "", text)
    vendors = frozenset(vendor for vendor, words in (("nvidia", _NVIDIA), ("amd", _AMD)) if re.search(words, text))
    generations = frozenset(
        "ada" if "lovelace" in word else word.replace(" ", "") for word in re.findall(_GENERATION, text)
    )
    for pattern in (_NVIDIA, _AMD, _GENERATION, *_NOISE):
        text = " ".join(re.sub(pattern, " ", text).split())
    # Spaces between digits stay, so that "A10 0" cannot become the A100.
    return Spelling(re.sub(r"(?<!\d) | (?!\d)", "", text), vendors, generations)


def short_keys(key: str) -> set[str]:
    """Returns a product's key and the forms that people use: `4090` for `rtx4090`, `rtx6000pro` for `rtxpro6000`."""
    keys = {key}
    # A workstation card's bare number is shared with other generations; see `shared_keys`.
    if match := re.fullmatch(r"(?:[gr]tx|rx|quadro(?!rtx)|jetson(?!t\d)|(?:ai)?pro|ryzen)(.+)", key):
        keys.add(match[1])
    if match := re.fullmatch(r"rtxpro(\d+)", key):
        keys |= {f"rtx{match[1]}pro", f"{match[1]}pro"}
    if match := re.fullmatch(r"rtx(a\d+)", key):
        keys |= {f"quadro{match[1]}", f"quadro{key}"}
    return keys


def shared_keys(name: str) -> set[str]:
    """Returns the keys that a workstation card shares with its namesakes: each generation has an "RTX 6000"."""
    match = re.fullmatch(r"Quadro RTX (\d+)|RTX (?:A|PRO )(\d+)(?: Blackwell)?|RTX (\d+) Ada", name)
    if match is None:
        return set()
    number = match[1] or match[2] or match[3]
    return {f"rtx{number}", number}


def resolve_devices(specs: Sequence[str], local: Callable[[], Sequence[Device]]) -> tuple[Device, ...]:
    """Returns the devices of repeated and comma-separated `--device` values, each once, in the order given.

    `local` is called only if a value asks for it.
    """
    chosen: dict[str, Device] = {}
    on_hand: set[str] = set()
    for name in (name for spec in specs for name in spec.split(",")):
        group = name.strip().lower()
        if group == "local":
            found = local()
            if not found:
                raise UnknownDeviceError(
                    "device 'local': no GPU was found on this machine; name one to check for, such as rtx4090 or common"
                )
            # What the driver reports beats the catalogue's record of the same name, whichever was asked for first.
            on_hand |= {device.label for device in found}
            chosen.update((device.label, device) for device in found)
            continue
        if group == "common":
            found = common_devices()
        elif group == "all":
            found = representatives()
        else:
            found = (find_device(name),)
        for device in found:
            if chosen.get(device.label, device).driver_name != device.driver_name and device.label not in on_hand:
                device = replace(device, name=device.driver_name)  # two variants of one product
            chosen.setdefault(device.label, device)
    return tuple(chosen.values())


def find_device(name: str) -> Device:
    """Returns the one product or architecture that `name` stands for, or raises UnknownDeviceError."""
    name = " ".join(name.split())
    if not name:
        raise UnknownDeviceError("a device name is empty; give a product (rtx4090) or an architecture (sm_89)")
    if arch := parse_arch(name):
        return _find_architecture(name, arch)

    # Reports print "T4 (sm_75)", and people paste it back.
    label = re.fullmatch(r"([^()]+)\(([^()]+)\)", name)
    arch = parse_arch(label[2]) if label else None
    if label and arch:
        device = find_device(label[1])
        if device.arch != arch:
            raise _unknown(name, [device.label, arch])
        return device

    spelling = parse_name(name)
    if not spelling.key and len(spelling.generations) == 1:
        return _find_generation(name, spelling)
    if spelling.key in _index():
        device = _index()[spelling.key]
        if not _agrees(spelling, device):
            raise _unknown(name, [device.label, *_suggest(spelling)])
        return _as_named(device, name)

    namesakes = [d for d in products() if spelling.key in shared_keys(d.name) and _agrees(spelling, d)]
    # A lone namesake is not enough without its generation: the catalogue may lack the others.
    if len(namesakes) == 1 and spelling.generations:
        return _as_named(namesakes[0], name)
    if namesakes:
        raise _ambiguous(name, namesakes)
    raise _unknown(name, _suggest(spelling))


def _as_named(device: Device, name: str) -> Device:
    """Libraries choose their tiles by the driver's name, so a script sees that of the variant that was named."""

    def words(text: str) -> set[str]:
        return set(re.findall(r"[a-z]+|\d+", text.lower()))

    counts = _entry_of(device).get("variants", {})
    variants = [replace(device, driver_name=variant, multiprocessors=count) for variant, count in counts.items()]
    known = (one for one in (device, *variants) if words(name) <= words(one.driver_name))
    is_drivers = re.fullmatch(r"(NVIDIA|Tesla|Quadro|GRID|AMD) [\w ()/-]+", name) and "UUID" not in name
    return next(known, replace(device, driver_name=name) if is_drivers else device)


def _find_architecture(name: str, arch: str) -> Device:
    for device in (*architectures(), *relatives()):
        if arch in (device.arch, *aliases(device)):
            return device
    known = [device.arch for device in architectures() if device.is_amd == arch.startswith("gfx")]
    raise UnknownDeviceError(f"unknown architecture {name!r}; did you mean {_either(known)}?")


def _find_generation(name: str, spelling: Spelling) -> Device:
    (generation,) = spelling.generations
    candidates = [device for device in representatives() if _agrees(spelling, device)]
    if not candidates:
        raise _unknown(name, [])
    if len(_generations()[generation]) > 1:
        raise _ambiguous(name, candidates)
    return _find_architecture(name, candidates[0].arch)


def _agrees(spelling: Spelling, device: Device) -> bool:
    """Tells whether the vendor and the generation in a name hold for the device. An "AMD A10" is no NVIDIA A10."""
    return spelling.vendors <= {device.vendor} and all(
        device.arch in _generations().get(generation, ()) for generation in spelling.generations
    )


@cache
def _generations() -> dict[str, list[str]]:
    """Returns the architectures behind a word such as ampere, including some that the catalogue lacks."""
    return {word: archs for name, archs in _data()["generations"].items() for word in parse_name(name).generations}


@cache
def _index() -> dict[str, Device]:
    """Returns every key that stands for exactly one device."""
    owners: defaultdict[str, set[Device]] = defaultdict(set)
    for device in (*products(), *architectures()):
        keys = short_keys(parse_name(device.name).key) - shared_keys(device.name)
        for alias in aliases(device):
            keys |= short_keys(parse_name(alias).key)
        for key in keys:
            owners[key].add(device)
    return {key: devices.pop() for key, devices in owners.items() if len(devices) == 1}


def _suggest(spelling: Spelling) -> list[str]:
    if not spelling.key:
        return []
    # A fragment such as "Jetson" or "7900" is best answered by the products that contain it.
    containing = [d for d in products() if spelling.key in parse_name(d.name).key]
    similar = [_index()[key] for key in get_close_matches(spelling.key, _index(), n=12)]
    labels = [device.label for device in containing + similar if _agrees(spelling, device)]
    return get_close_matches(spelling.key, _GROUPS, n=1, cutoff=0.75) + labels


def _unknown(name: str, suggestions: Sequence[str]) -> UnknownDeviceError:
    if best := list(dict.fromkeys(suggestions))[:_MOST_SUGGESTIONS]:
        advice = f"did you mean {_either(best)}?"
    else:
        advice = "give a product (rtx4090) or an architecture (sm_89, gfx942)."
    return UnknownDeviceError(f"unknown device {name!r}; {advice} `shmemdoctor devices` lists all")


def _ambiguous(name: str, candidates: Sequence[Device]) -> UnknownDeviceError:
    labels = [device.label for device in candidates]
    return UnknownDeviceError(f"device {name!r} is ambiguous; did you mean {_either(labels)}?")


def _either(options: Sequence[str]) -> str:
    *others, last = options
    return f"{', '.join(others)} or {last}" if others else last
