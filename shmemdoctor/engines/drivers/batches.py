"""Makes the inputs of a transformers model from its config, with no tokenizer or processor."""

import inspect
from typing import Any

import torch

Batch = dict[str, Any]


def batch_for(model: Any, batch: int, length: int) -> tuple[Batch, str] | None:
    """Returns a batch and its size in words, or None for a kind of input that is not known."""
    config, name = model.config.get_text_config(), model.main_input_name
    if name == "input_ids":
        most = getattr(config, "max_position_embeddings", None) or 0
        if 32 < most < length + 16:
            length = most // 16 * 16 - 32 + length % 16
        tokens = torch.ones(batch, length, dtype=torch.long, device="cuda")
        mask = torch.ones_like(tokens)
        mask[1:2, :1] = 0  # a batch has padding
        return {name: tokens, "attention_mask": mask}, f"{batch}×{length}"
    if shape := _shape_of(name, model.config):
        return {name: torch.zeros(batch, *shape, dtype=model.dtype, device="cuda")}, f"batch {batch}"
    return None


def _shape_of(name: str, config: Any) -> tuple[int, ...]:
    if name == "input_values":
        return (16000,)
    if name == "input_features" and hasattr(config, "max_source_positions"):
        return config.num_mel_bins, 2 * config.max_source_positions
    if name == "pixel_values":
        config = getattr(config, "vision_config", None) or getattr(config, "encoder", None) or config
        size = getattr(config, "image_size", None) or 224
        return getattr(config, "num_channels", 3), *((size, size) if isinstance(size, int) else size)
    return ()


def with_decoder_input(model: Any, inputs: Batch) -> Batch:
    if not model.config.is_encoder_decoder:
        return inputs
    batch = len(inputs[model.main_input_name])
    return {**inputs, "decoder_input_ids": torch.ones(batch, 17, dtype=torch.long, device="cuda")}


def image_for(model: Any) -> Batch:
    """Returns the arguments of `get_image_features` for one image: whole, or as a row of patches."""
    vision, taken = model.config.vision_config, inspect.signature(model.get_image_features).parameters
    shape = (1, *_shape_of("pixel_values", model.config))
    others = {"image_sizes": [shape[2:]], "image_grid_thw": [(1, 32, 32)]}
    if "image_grid_thw" in taken:
        shape = (32 * 32, 3 * getattr(vision, "temporal_patch_size", 1) * vision.patch_size**2)
    image = {name: torch.tensor(value, device="cuda") for name, value in others.items() if name in taken}
    return {"pixel_values": torch.zeros(shape, dtype=model.dtype, device="cuda"), **image}
