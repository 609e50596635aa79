"""Puts a model through vLLM, with the defaults of `vllm serve` and blank weights: with_vllm.py FOLDER [FLAGS]"""

import itertools
import os
import sys
from typing import Any

import torch
from driving import covered, skipped
from traffic import GREEDY, NEW_TOKENS, OTHER_MEDIA, SAMPLED, require_build_for_vendor, telling_of_refusal, waves

os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"  # each further process imports all of vLLM again

from vllm import EngineArgs, LLMEngine, PoolingParams, SamplingParams
from vllm.config import ModelConfig
from vllm.entrypoints.cli.serve import make_arg_parser
from vllm.model_executor.models import registry
from vllm.usage.usage_lib import UsageContext
from vllm.utils.argparse_utils import FlexibleArgumentParser

_names = map(str, itertools.count())


def start(folder: str, flags: list[str]) -> Any:
    registry._run_in_subprocess = lambda inspect_model: inspect_model()
    parser = make_arg_parser(FlexibleArgumentParser(prog="vllm serve"))
    arguments = EngineArgs.from_cli_args(parser.parse_args(flags))
    arguments.model, arguments.revision, arguments.load_format = folder, None, "dummy"
    arguments.tokenizer, arguments.skip_tokenizer_init = None, True
    # These two map the memory of other GPUs.
    arguments.disable_custom_all_reduce = True
    arguments.compilation_config.pass_config.fuse_allreduce_rms = False
    # Whether the weights fit is told apart, so they leave room for the cache whatever their size.
    arguments.kv_cache_memory_bytes = arguments.kv_cache_memory_bytes or torch.cuda.mem_get_info()[1] // 2
    if not arguments.language_model_only:
        # Images and sound need the files of a processor. Attention must still be chosen as if they could come.
        arguments.language_model_only = True
        ModelConfig._supports_multimodal_for_mm_prefix = lambda _: True
    return LLMEngine.from_engine_args(arguments, UsageContext.OPENAI_API_SERVER)


def answer(engine: Any, prompts: list[list[int]]) -> None:
    for number, prompt in enumerate(prompts):
        if engine.model_config.runner_type == "pooling":
            parameters = PoolingParams(task=min(engine.get_supported_tasks()))
        else:  # the first request is greedy, and the others sample
            sampling = SAMPLED if number else GREEDY
            parameters = SamplingParams(max_tokens=NEW_TOKENS, ignore_eos=True, detokenize=False, **sampling)
        engine.add_request(next(_names), {"prompt_token_ids": prompt}, parameters)
    while engine.has_unfinished_requests():
        engine.step()


def main() -> None:
    require_build_for_vendor("vLLM")
    with telling_of_refusal("TRITON_ATTN"):
        engine = start(sys.argv[1], sys.argv[2:])
        model, config = engine.model_config, engine.vllm_config
        covered("start-up" if model.enforce_eager else "start-up with torch.compile and CUDA graphs")
        step = config.scheduler_config.max_num_batched_tokens
        for wave in waves(model.get_vocab_size(), model.max_model_len, step):
            for prompts in wave.batches:
                answer(engine, prompts)
            covered(wave.name)
    if model.is_multimodal_model:
        skipped(OTHER_MEDIA)
    engine.engine_core.shutdown()


if __name__ == "__main__":
    main()
