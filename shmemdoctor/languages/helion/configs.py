"""Translates between a `helion.Config`, which holds lists, and a setting, which holds scalars."""

import contextlib
import copy
from collections.abc import Iterable, Mapping
from typing import Any

from shmemdoctor.languages.helion import internals
from shmemdoctor.model import Setting

BLOCKS, LOOP_STAGES = "block_sizes", "range_num_stages"
WRITTEN_AT = "shmemdoctor_site"  # each config is given this attribute as it is made
WON_FOR = "shmemdoctor_won_for"
_PIPELINED = 3


def as_config(config: Any) -> Any:
    """Helion also takes a plain dict."""
    return internals.config_class().from_dict(config) if isinstance(config, dict) else config


def as_winner(config: Any, tuned_for: str) -> Any:
    """Returns a copy that is known to stand for the winner of an autotune."""
    winner = copy.copy(config)
    setattr(winner, WON_FOR, tuned_for)
    return winner


def completed(bound: Any, config: Any) -> Any:
    """Returns a copy with the values that Helion uses, its defaults included."""
    full = internals.config_class().from_dict(copy.deepcopy(dict(config)))
    bound.config_spec.normalize(full)
    return full


def shortened(bound: Any, config: Any) -> Any:
    """Leaves out what Helion would fill in alike. Its own `minimize` compares with other defaults than those."""
    full = completed(bound, config)
    kept = dict(full)
    for key in sorted(kept.keys() - {BLOCKS, "num_warps", "num_stages"}):
        rest = {name: value for name, value in kept.items() if name != key}
        with contextlib.suppress(Exception):  # Helion refuses the others without it
            if dict(completed(bound, rest)) == dict(full):
                kept = rest
    return as_config(kept)


def setting_of(bound: Any, config: Any) -> Setting:
    full = completed(bound, config)
    blocks = {element(BLOCKS, at): size for at, size in enumerate(full.block_sizes)}
    # A loop whose own number is 0 follows `num_stages`.
    loops = {element(LOOP_STAGES, at): stages for at, stages in enumerate(full.range_num_stages) if stages}
    return {**blocks, **loops, "num_warps": full.num_warps, "num_stages": full.num_stages}


def element(key: str, index: int) -> str:
    return f"{key}[{index}]"


def changed(bound: Any, config: Any, changes: Mapping[str, Any]) -> Any:
    full = completed(bound, config)
    values: dict[str, Any] = {}
    for name, value in changes.items():
        key, _, index = name.removesuffix("]").partition("[")
        if index:
            values.setdefault(key, list(full[key]))[int(index)] = value
        else:
            values[key] = value
    result = internals.config_class().from_dict({**config, **values})
    setattr(result, WRITTEN_AT, getattr(config, WRITTEN_AT, None))
    return result


def deepened(bound: Any, config: Any) -> dict[str, int]:
    """Returns the changes that let Triton pipeline every loop."""
    loops = range(len(completed(bound, config).range_num_stages))
    return dict.fromkeys(("num_stages", *(element(LOOP_STAGES, at) for at in loops)), _PIPELINED)


def spelled(config: Any, names: Iterable[str]) -> str:
    """Returns the arguments of `helion.Config` that hold these knobs."""
    return ", ".join(f"{key}={config[key]!r}" for key in dict.fromkeys(name.partition("[")[0] for name in names))
