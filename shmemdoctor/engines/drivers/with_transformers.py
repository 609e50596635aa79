"""Puts a model through transformers: generation, then forward and backward, with the kernels that it would use."""

import argparse
import importlib.util
import logging
import os
import re
import sys
import traceback
from typing import Any, NoReturn

import torch
import transformers
from batches import batch_for, image_for, with_decoder_input
from driving import assumed, covered, refuse, skipped, unknown, widened
from loading import LackingError, config_and_class

# Each is a batch and a length. Triton specializes a kernel on whether a number is 1, or a multiple of 16.
INFERENCE = ((1, 7), (1, 2048), (3, 1001), (32, 32))
TRAINING = ((1, 2048), (3, 201))
NEW_TOKENS = 3
_QUANTIZATIONS = {
    "fp8": {"quant_method": "fp8"},
    "bnb-4bit": {"quant_method": "bitsandbytes", "load_in_4bit": True},
    "bnb-8bit": {"quant_method": "bitsandbytes", "load_in_8bit": True},
}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="transformers", allow_abbrev=False, add_help=False)
    parser.add_argument("folder")
    parser.add_argument("--dtype", default="auto", choices=("auto", "float16", "bfloat16", "float32"))
    parser.add_argument("--trust-remote-code", action="store_true")
    parser.add_argument("--revision")
    parser.add_argument("--attn-implementation")
    parser.add_argument("--experts-implementation")
    parser.add_argument("--quantization", choices=_QUANTIZATIONS)
    parser.add_argument("-tp", "--tp", "--tp-size", "--tensor-parallel-size", type=int, default=1)
    parser.add_argument("--inference-only", action="store_true")
    return parser.parse_args()


class Fallbacks(logging.Handler):
    """Passes on the warnings in which transformers says that it does without a kernel."""

    loops_over_tokens = False

    def emit(self, record: logging.LogRecord) -> None:
        text = record.getMessage()
        if re.search(r"`selective_scan_fn` is falling back|sequential implementation", text):
            Fallbacks.loops_over_tokens = True
        if found := re.search(r"falling back to its reference .* because `(.*?)`", text):
            skipped(f"the kernels of {found[1]}, which transformers would use if it could import them")
        elif "fast path is not available" in text:
            libraries = " and ".join(re.findall(r"github\.com/[\w-]+/([\w-]+)", text))
            skipped(f"the kernels of {libraries}, which transformers would use if it could import them all")
        elif "default to dequantizing" in text:
            widened("the quantized kernels, since transformers widens the weights to 16 bits there")


def load(arguments: argparse.Namespace) -> Any:
    """Loads the model as a user would, from a checkpoint that has no tensors."""
    config, model_class = config_and_class(arguments.folder, trusts_code=arguments.trust_remote_code)
    options = {name: value for name, value in vars(arguments).items() if value and name.endswith("_implementation")}
    dtype = (config.dtype or torch.float32) if arguments.dtype == "auto" else arguments.dtype
    if arguments.quantization:
        config.quantization_config = _QUANTIZATIONS[arguments.quantization]
    base = transformers.PreTrainedModel
    base._initialize_missing_keys = lambda *_, **__: None
    if arguments.tp > 1:
        options["tp_plan"] = "auto"
    else:
        # A `device_map` would need accelerate, and transformers 4 would widen the quantized tensors that it makes.
        base._move_missing_keys_from_meta_to_device = base._move_missing_keys_from_meta_to_cpu = make_blank_weights
    model = model_class.from_pretrained(None, config=config, state_dict={}, dtype=dtype, **options)
    for tensor in (*model.parameters(), *model.buffers()):
        tensor.data = torch.zeros_like(tensor)
    return model


def make_blank_weights(model: Any, *_: object, **__: object) -> None:
    model.to_empty(device="cuda")


def load_with_the_kernels_at_hand(arguments: argparse.Namespace) -> Any:
    """transformers stops if it cannot get a kernel from the Hub, though most are only there for speed."""
    try:
        return load(arguments)
    except Exception as error:
        if not is_from_the_hub(error):
            raise
    os.environ["USE_HUB_KERNELS"] = "0"
    assumed("USE_HUB_KERNELS=0")
    skipped("the Hub's kernels, which cannot be loaded here, so this holds with USE_HUB_KERNELS=0")
    return load(arguments)


def is_from_the_hub(error: Exception) -> bool:
    modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(error.__traceback__))
    return any(name.startswith("kernels.") for name in modules) or "kernels-community/" in str(error)


def give_up(error: Exception) -> NoReturn:
    """A kernel that is out of reach here may well be at hand where the model is to run."""
    if not (is_from_the_hub(error) and importlib.util.find_spec("kernels")):
        refuse(error)
    name = re.search(r"kernels-community/[\w-]+", str(error))
    unknown(f"the model needs {name[0] if name else 'a kernel'} from the Hub, which cannot be loaded here")
    raise SystemExit


def route_to_the_first_experts() -> None:
    """The host may loop over the experts that a router has picked, so those must not depend on made-up scores."""

    def first(scores: Any, k: int, dim: int = -1, *_: object, **__: object) -> Any:
        values = scores.narrow(dim, 0, k).clone()
        places = torch.arange(k, device=scores.device).expand(values.movedim(dim, -1).shape)
        return torch.return_types.topk((values, places.movedim(-1, dim).contiguous()))

    torch.topk = torch.Tensor.topk = first


def affordable(length: int) -> int:
    """Without its kernel, Mamba's scan is a Python loop over the tokens, which would take minutes."""
    return min(length, 64 + length % 16) if Fallbacks.loops_over_tokens else length


def same_token(tokens: Any, _scores: Any) -> Any:
    """Takes the place of the made-up scores, so that they cannot decide what comes next."""
    return torch.arange(2.0, device=tokens.device).repeat(len(tokens), 1)


@torch.no_grad()  # type: ignore[untyped-decorator]
def infer(model: Any) -> None:
    for batch, length in INFERENCE:
        inputs, size = batch_for(model, batch, affordable(length))
        if model.can_generate():
            model.generation_config.update(eos_token_id=None, pad_token_id=0, do_sample=False, num_beams=1)
            model.generate(**inputs, max_new_tokens=NEW_TOKENS, logits_processor=[same_token])
            covered(f"prefill and decoding of {size}")
        else:
            model(**with_decoder_input(model, inputs))
            covered(f"forward of {size}")


@torch.no_grad()  # type: ignore[untyped-decorator]
def encode_other_media(model: Any) -> None:
    for part in getattr(model.config, "sub_configs", ()):
        if part == "vision_config" and hasattr(model, "get_image_features"):
            try:
                model.get_image_features(**image_for(model))
            except (AttributeError, IndexError, RuntimeError, TypeError, ValueError):
                skipped("images, whose form only the model's processor knows")
                continue
            model.get_image_features(**image_for(model))  # above, a kernel's failure would count as handled
            covered("the vision tower")
        elif re.search(r"vis|audio|speech|talker", part) and getattr(model.config, part) is not None:
            skipped(f"the part that {part} describes, whose inputs only the model's processor knows")


def train(model: Any, how: str = "") -> None:
    model.train()
    for batch, length in TRAINING:
        inputs, size = batch_for(model, batch, affordable(length))
        inputs = with_decoder_input(model, inputs)
        if model.can_generate():
            labels = inputs.get("decoder_input_ids", inputs.get("input_ids"))
            loss = model(**inputs, labels=labels, use_cache=False).loss
        else:
            loss = model(**inputs)[0].sum()
        loss.backward()
        model.zero_grad()
        covered(f"forward and backward{how} of {size}")


def train_with_liger(model: Any) -> None:
    """The Trainer does this for `use_liger_kernel`."""
    try:
        from liger_kernel.transformers import monkey_patch

        if model.config.model_type in monkey_patch.MODEL_TYPE_TO_APPLY_LIGER_FN:
            monkey_patch._apply_liger_kernel_to_instance(model=model)
            train(model, " with Liger")
    except (AttributeError, ImportError, TypeError) as error:  # each release of it suits only some of transformers
        skipped(f"training with Liger, which fails on this model with {error!r}")


def main() -> None:
    arguments = parse_arguments()
    if arguments.tp > 1 and "LOCAL_RANK" not in os.environ:
        launcher = ["-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={arguments.tp}"]
        os.execv(sys.executable, [sys.executable, *launcher, "--", *sys.argv])
    logging.getLogger("transformers").addHandler(Fallbacks())
    try:
        model = load_with_the_kernels_at_hand(arguments)
    except (LackingError, ImportError, ValueError) as error:
        give_up(error)
    try:
        exercise(model, arguments)
    except ImportError as error:  # a quantized layer loads its kernel when it is first called
        give_up(error)


def exercise(model: Any, arguments: argparse.Namespace) -> None:
    if batch_for(model, 1, 1) is None:
        unknown(f"{type(model).__name__} takes {model.main_input_name}, which only its processor can make")
        return
    quantization = getattr(getattr(model, "hf_quantizer", None), "quantization_config", None)
    is_plain = all(one.is_floating_point() and one.element_size() > 1 for one in model.state_dict().values())
    if quantization and is_plain and not getattr(quantization, "dequantize", False):
        unknown("the quantized layers cannot be set up without their weights")
    route_to_the_first_experts()
    infer(model)
    if model.main_input_name == "input_ids":
        encode_other_media(model)
    if arguments.inference_only:
        skipped("training, as --inference-only asks")
    elif not getattr(getattr(model, "hf_quantizer", None), "is_trainable", True):
        skipped("training, which transformers does not offer for this quantization")
    else:
        train(model)
        if importlib.util.find_spec("liger_kernel"):
            train_with_liger(model)


if __name__ == "__main__":
    main()
