"""Builds a model on the meta device, to count its weights and to see how few layers hold every kind.

A config's class may add kinds that the file does not tell of, such as Gemma 3's full attention in every sixth layer.

    python survey.py FOLDER [--trust-remote-code]
"""

import contextlib
import json
import sys
from pathlib import Path
from typing import Any

import torch
from loading import LackingError, config_and_class
from shrinking import shrunk

_DEPTHS = (2, 3, 4, 6, 8, 12, 16, 24, 32, 48)
_LISTS = (torch.nn.ModuleList, torch.nn.ModuleDict, torch.nn.Sequential)


def build(folder: str, *, trusts_code: bool) -> Any:
    config, model_class = config_and_class(folder, trusts_code=trusts_code)
    with torch.device("meta"):
        return model_class._from_config(config)


def kinds_in(model: Any) -> set[object]:
    """Returns the kinds of the layers, which are the modules that stand in a list."""
    lists = (module for module in model.modules() if isinstance(module, _LISTS))
    return {_kind_of(layer) for layers in lists for layer in layers.children()}


def _kind_of(module: Any) -> object:
    """Describes a module by its class, shapes and switches, and by the kinds of its parts."""
    if isinstance(module, _LISTS):
        return frozenset(map(_kind_of, module.children()))
    shapes = [(name, tuple(weight.shape)) for name, weight in module.named_parameters(recurse=False)]
    switches = [(name, value) for name, value in vars(module).items() if _is_switch(name, value)]
    return type(module).__name__, *shapes, *switches, *((name, _kind_of(one)) for name, one in module.named_children())


def _is_switch(name: str, value: object) -> bool:
    is_plain = isinstance(value, bool) or (isinstance(value, (int, str)) and ("window" in name or "type" in name))
    return is_plain and not name.startswith("_")


def least_depth(folder: str, whole: Any, *, trusts_code: bool) -> int | None:
    """Returns None if no cut is known to keep every kind. Each try is written over the folder's config."""
    path = Path(folder, "config.json")
    config, kinds = json.loads(path.read_text()), kinds_in(whole)
    for depth in _DEPTHS:
        path.write_text(json.dumps(shrunk(config, depth)))
        with contextlib.suppress(Exception):  # the class does not take so few layers
            if kinds_in(build(folder, trusts_code=trusts_code)) >= kinds:
                return depth
    return None


def survey(folder: str, *, trusts_code: bool) -> dict[str, Any]:
    try:
        whole = build(folder, trusts_code=trusts_code)
    except LackingError as error:
        return {"lack": str(error)}
    sizes = {name: weight.numel() for name, weight in whole.named_parameters() if weight.dim() > 1}
    return {
        "parameters": sum(weight.numel() for weight in whole.parameters()),
        "quantizable": sum(size for name, size in sizes.items() if "embed" not in name and "lm_head" not in name),
        "depth": least_depth(folder, whole, trusts_code=trusts_code),
    }


if __name__ == "__main__":
    print(f"\nsurveyed: {json.dumps(survey(sys.argv[1], trusts_code='--trust-remote-code' in sys.argv))}")
