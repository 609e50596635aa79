"""Reduces the many ways to write a GPU's name to one key.

Only words known to leave the architecture unchanged are dropped. An unknown word stays in the key, which then
matches nothing: a refusal is better than a wrong GPU.
"""

import re
from typing import NamedTuple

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


class Spelling(NamedTuple):
    """Describes what a name says. The parts beside the key are empty unless the name has them."""

    key: str
    """The key is the model alone, such as `rtx4090`."""
    vendors: frozenset[str]
    generations: frozenset[str]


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
