"""Finds the config and the class that transformers has for a folder."""

import json
from pathlib import Path
from typing import Any

import transformers
from transformers.dynamic_module_utils import get_class_from_dynamic_module
from transformers.models.auto import modeling_auto

_HEADS = ("CAUSAL_LM", "IMAGE_TEXT_TO_TEXT", "SEQ_TO_SEQ_CAUSAL_LM", "SPEECH_SEQ_2_SEQ")


class LackingError(Exception):
    """transformers has no code for the model."""


def config_and_class(folder: str, *, trusts_code: bool) -> tuple[Any, Any]:
    written = json.loads(Path(folder, "config.json").read_text())
    kind, own_code = written.get("model_type"), written.get("auto_map") or {}
    if kind not in transformers.CONFIG_MAPPING and not (trusts_code and own_code):
        step = "add --trust-remote-code to run the repository's own" if own_code else "a newer release may have it"
        name = kind or written["architectures"]
        raise LackingError(f"transformers {transformers.__version__} has no code for the architecture {name}: {step}")
    config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=trusts_code)
    own_classes = [own_code[name] for name in sorted(own_code, key=len, reverse=True) if name.startswith("AutoModel")]
    if trusts_code and own_classes:
        reference = own_code.get("AutoModelForCausalLM", own_classes[0])
        return config, get_class_from_dynamic_module(reference, folder)
    return config, class_for(config)


def class_for(config: Any) -> Any:
    for name in config.architectures or ():
        if isinstance(config, getattr(getattr(transformers, name, None), "config_class", None) or ()):
            return getattr(transformers, name)
    for mapping in (
        *(getattr(modeling_auto, f"MODEL_FOR_{head}_MAPPING") for head in _HEADS),
        transformers.MODEL_MAPPING,
    ):
        if type(config) in mapping:
            found = mapping[type(config)]
            return found[0] if isinstance(found, tuple) else found
    raise LackingError(f"transformers {transformers.__version__} has no model for a {type(config).__name__}")
