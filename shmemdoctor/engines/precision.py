"""Tells how many bits an engine gives each weight, from its flags and the model's config."""

import json
import re
from collections.abc import Sequence
from typing import Any

from shmemdoctor.engines.catalogue import value_in

# The first of these that is found decides. Most configs give the number, and some only the method.
_SIGNS = (
    r'"weights": \{[^{}]*"num_bits": (\d+)',
    r'"(?:w_|num_)?bits?": (\d+)',
    r'"load_in_(\d)bit": true',
    r'"(?:quant_method|quant_algo)": "[^"]*?(?:fp|int|w|bnb-)([48])',
)
_OF_FOUR_BITS = r'"quant_method": "(awq|gptq|bitsandbytes)'
_ALIASES = {"fp16": "float16", "half": "float16", "bf16": "bfloat16", "fp32": "float32", "float": "float32"}


def dtype_named(name: str) -> str:
    """Returns the name that every engine takes."""
    name = name.lower().removeprefix("torch.")
    return _ALIASES.get(name, name)


def plain_bits(flags: Sequence[str], config: dict[str, Any], *, narrows: bool) -> int:
    """An engine that `narrows` takes a float32 checkpoint in 16 bits, unless it is told otherwise."""
    dtype = value_in(flags, "--dtype") or "auto"
    if dtype == "auto" and not narrows:
        dtype = config.get("dtype") or config.get("torch_dtype") or "float32"
    return 32 if dtype_named(str(dtype)) == "float32" else 16


def quantized_bits(flags: Sequence[str], descriptions: Sequence[object]) -> int | None:
    text = json.dumps([*descriptions, {"quant_method": value_in(flags, "--quantization|-q")}]).lower()
    for sign in _SIGNS:
        if found := re.search(sign, text):
            return int(found[1])
    return 4 if re.search(_OF_FOUR_BITS, text) else None
