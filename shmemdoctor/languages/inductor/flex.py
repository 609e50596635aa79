"""Knows the `kernel_options` of flex attention: which may be turned, how far, and how they are spelled."""

import functools
import inspect
import pkgutil
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from shmemdoctor.analysis.space import Knob
from shmemdoctor.languages.inductor import internals
from shmemdoctor.model import Setting

NOT_DECODING = "FORCE_USE_FLEX_ATTENTION"
_OPTIONS_AT = {False: 6, True: 11}  # among the arguments of the forward's lowering, and of the backward's
_SET_BY_TORCH = {
    "BACKEND": "AUTO",
    "PRESCALE_QK": False,
    "ROWS_GUARANTEED_SAFE": False,
    "WRITE_DQ": True,
    "BLOCKS_ARE_CONTIGUOUS": False,
}
_DEFINE = re.compile(r"^( +)(\w+) : tl\.constexpr = (.*)$", re.MULTILINE)
# The backward is two loops that share their memory, so a tile of one is only worth halving with its twin in the other.
_TILES = ("BLOCK_M", "BLOCK_N", "BLOCK_M1/BLOCK_N2", "BLOCK_N1/BLOCK_M2")
_FORWARD_TILES = ("BLOCK_M", "BLOCK_N")
_BACKWARD_TILES = ("BLOCK_M1", "BLOCK_N2", "BLOCK_N1", "BLOCK_M2")
MULTIPLES = (("BLOCK_N1", "BLOCK_M1"), ("BLOCK_M2", "BLOCK_N2"))
_LEAST_TILE, _LONG_QUERY = 16, 128


@dataclass
class FlexCall:
    """Describes one direction of one call of `flex_attention`, as Inductor lowers it."""

    line: str
    is_backward: bool
    written: Setting
    """These are the user's own options."""
    outline: tuple[object, ...]
    """This holds what decides its tiles, apart from the GPU."""
    candidates: int = 1

    @classmethod
    def of(cls, arguments: tuple[Any, ...], line: str, *, is_backward: bool) -> "FlexCall":
        at = _OPTIONS_AT[is_backward]
        query, key, value = (one.meta["val"] for one in internals.graph().current_node.args[:3])
        own = ((name, one) for name, one in arguments[at].items() if not name.startswith("OUTPUT_"))
        written: Setting = {
            name: one for name, one in own if _SET_BY_TORCH.get(name) != one and isinstance(one, (int, float, str))
        }
        sizes = query.shape[-1], value.shape[-1], query.shape[1] // key.shape[1], *arguments[at - 2][-3:-1]
        is_short = _hint(query.shape[2]) < _LONG_QUERY
        outline = is_backward, str(query.dtype), *map(_hint, sizes), is_short, sorted(written.items())
        return cls(line, is_backward, written, (*outline, bool(internals.setting("max_autotune"))))

    @property
    def name(self) -> str:
        return "flex_attention_backward" if self.is_backward else "flex_attention"

    def with_options(self, arguments: tuple[Any, ...], options: Setting) -> tuple[Any, ...]:
        at = _OPTIONS_AT[self.is_backward]
        return (*arguments[:at], {**arguments[at], **options}, *arguments[at + 1 :])

    def spelled(self, values: Setting) -> Setting:
        """Returns the options that give this direction these values, and leave the other as it is."""
        prefix = "bwd_" if self.is_backward else "fwd_"
        options = {f"{prefix}{name}": value for name, value in values.items()}
        if "BLOCK_M" in values and "fwd_BLOCK_M" not in self.written:
            # The same call may decode, which masks its rows only by the name without a prefix.
            options["BLOCK_M"] = options.pop("fwd_BLOCK_M")
        if "BLOCK_M" in values and not decoding_follows_tile():
            options[NOT_DECODING] = True
        return options


@functools.cache
def decoding_follows_tile() -> bool:
    """An older decoding kernel has one tile for all queries, and silently leaves out those beyond it."""
    for home in ("torch._inductor.kernel.flex.flex_decoding", "torch._inductor.kernel.flex_decoding"):
        try:
            return '"BLOCK_M"' in inspect.getsource(pkgutil.resolve_name(f"{home}:flex_decoding_grid").fn)
        except (ImportError, AttributeError, OSError):
            continue
    return False


def defines_in(source: str) -> dict[str, int]:
    """Returns the whole numbers that a template has written into a kernel."""
    return {name: int(value) for _, name, value in _DEFINE.findall(source) if value.isdecimal()}


def tiles_in(source: str) -> Setting:
    """The user's options are written into the kernels of both directions, though each uses only its own."""
    tiles = (pair for pair in sorted(defines_in(source).items()) if pair[0].startswith("BLOCK_"))
    unused = _FORWARD_TILES if "arg_DELTA" in source else _BACKWARD_TILES
    return {name: value for name, value in tiles if name not in unused}


def is_decoding(source: str) -> bool:
    return "SPLIT_KV" in defines_in(source)


def paired(setting: Setting) -> Setting:
    """Returns the setting with one value for each knob."""
    present = [name for name in _TILES if name.split("/")[0] in setting]
    tiles: Setting = {name: max(int(setting[part] or 0) for part in name.split("/")) for name in present}
    return tiles | {name: setting[name] for name in ("num_warps", "num_stages")}


def unpaired(changes: Mapping[str, int], written: Setting) -> dict[str, int]:
    parts = ((part, value, "/" in name) for name, value in changes.items() for part in name.split("/"))
    values = {part: min(value, int(written[part] or 0)) if is_pair else value for part, value, is_pair in parts}
    return {name: value for name, value in values.items() if value != written[name]}


def knobs_for(base: Setting, source: str) -> list[Knob]:
    """Halving a tile keeps it a divisor of the block mask's size, which Inductor requires."""
    least = dict.fromkeys(_TILES, _LEAST_TILE)
    if is_decoding(source):
        heads = defines_in(source).get("GQA_SHARED_HEADS", 1)
        least["BLOCK_M"] = max(_LEAST_TILE, heads) if decoding_follows_tile() else int(base["BLOCK_M"] or 0)
    knobs = [Knob("num_stages", "stages", tuple(range(1, int(base["num_stages"] or 1) + 1)))]
    for name in (name for name in _TILES if name in base):
        halvings = (int(base[name] or 0) >> times for times in reversed(range(12)))
        knobs.append(Knob(name, "tile", tuple(value for value in halvings if value >= least[name])))
    warps = tuple(sorted({4, 8, int(base["num_warps"] or 4)}))  # what spills is a wide head's accumulators
    knobs.append(Knob("num_warps", "warps", warps, may_grow=True, relieves_spills=True))
    return [knob for knob in knobs if len(knob.values) > 1]


def is_valid(setting: Setting) -> bool:
    return all(
        int(setting[outer] or 0) % int(setting[inner] or 1) == 0 for outer, inner in MULTIPLES if outer in setting
    )


def retiled(source: str, tiles: Mapping[str, int]) -> str:
    """Returns the code that Inductor generates with these tiles."""
    return _DEFINE.sub(lambda found: f"{found[1]}{found[2]} : tl.constexpr = {tiles.get(found[2], found[3])}", source)


def canonical(source: str) -> str:
    """A template writes its constants in the order in which the options were given."""
    return re.sub(
        r"(?:^ +\w+ : tl\.constexpr = .*\n)+", lambda run: "".join(sorted(run[0].splitlines(True))), source, flags=re.M
    )


def _hint(size: Any) -> int:
    if isinstance(size, torch.SymInt):
        return int(size.node.hint or 0)
    return int(size) if isinstance(size, int) or size.is_number else 0
