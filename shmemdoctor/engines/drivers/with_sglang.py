"""Puts a model through SGLang, with its server's defaults and blank weights: with_sglang.py FOLDER [FLAGS]"""

import argparse
import contextlib
import json
import signal
import sys
from pathlib import Path
from typing import Any

import torch
from driving import covered, skipped, unknown
from sglang.srt.entrypoints import engine as engines
from sglang.srt.managers import scheduler
from sglang.srt.server_args import ServerArgs
from traffic import (
    GREEDY,
    NEW_TOKENS,
    OTHER_MEDIA,
    SAMPLED,
    refuse_for,
    require_build_for_vendor,
    telling_of_refusal,
    waves,
)

_OTHER_ATTENTION = "triton"
_OWN_FLAGS = "--load-format=dummy --skip-tokenizer-init --watchdog-timeout=1e5 --sleep-on-idle"


def run_scheduler(*arguments: Any, **options: Any) -> None:
    """The scheduler has a process of its own, and only logs the error that ends it."""
    describe = scheduler.get_exception_traceback

    def describe_and_tell() -> Any:
        with contextlib.suppress(SystemExit):  # it must go on, to stop the other processes
            refuse_for(sys.exc_info()[1] or Exception(), _OTHER_ATTENTION)
        return describe()

    scheduler.get_exception_traceback = describe_and_tell
    # Whether the weights fit is told apart, so they leave room for the cache whatever their size.
    _, total = torch.cuda.mem_get_info()
    torch.cuda.mem_get_info = lambda *_: (total, total)
    scheduler.run_scheduler_process(*arguments, **options)


class Engine(engines.Engine):  # type: ignore[misc]
    run_scheduler_process_func = staticmethod(run_scheduler)


def start(folder: str, flags: list[str]) -> Any:
    parser = argparse.ArgumentParser(prog="sglang serve")
    ServerArgs.add_cli_args(parser)
    arguments = parser.parse_args([*flags, "--model-path", folder, *_OWN_FLAGS.split()])
    arguments.enforce_disable_flashinfer_allreduce_fusion = True  # it maps the memory of other GPUs
    arguments.enable_multimodal = False  # images and sound need the files of a processor
    return Engine(server_args=ServerArgs.from_cli_args(arguments))


def main() -> None:
    require_build_for_vendor("SGLang")
    with telling_of_refusal(_OTHER_ATTENTION):
        engine = start(sys.argv[1], sys.argv[2:])
    model, settings = engine.tokenizer_manager.model_config, engine.get_server_info()
    covered("start-up" if settings.get("disable_cuda_graph") else "start-up with CUDA graphs")
    if not model.is_generation:
        unknown("SGLang takes only text for embeddings, which needs the model's tokenizer")
        return
    step = max(settings["chunked_prefill_size"] or 0, 0) or settings["max_prefill_tokens"]
    for wave in waves(model.vocab_size, engine.tokenizer_manager.max_req_input_len, step):
        for prompts in wave.batches:  # a lone request is greedy, and a batch samples
            sampling = SAMPLED if prompts[1:] else GREEDY
            parameters = {**sampling, "max_new_tokens": NEW_TOKENS, "ignore_eos": True}
            engine.generate(input_ids=prompts, sampling_params=parameters)
        covered(wave.name)
    if {"vision_config", "audio_config"} & json.loads(Path(sys.argv[1], "config.json").read_text()).keys():
        skipped(OTHER_MEDIA)
    signal.signal(signal.SIGQUIT, signal.SIG_IGN)  # a rank sends it if another is stopped first
    engine.shutdown()


if __name__ == "__main__":
    main()
