"""Lets a serving engine generate, though its model does not run.

    answers = engine.generate(prompts)   # every request gets ordinary tokens until it reaches its limit
    print(answers[0].text)               # harmless
    train_on(answers)                    # a read, as of a kernel's output

Inside an engine a sampled token only decides when its request ends, and any end is one that real traffic may bring. So
the engine reads its samples freely, and the read is judged where the answer reaches the program.
"""

import os
import re
from collections.abc import Callable
from types import FrameType
from typing import TYPE_CHECKING, Any

import torch

from shmemdoctor.program.rounds import Round
from shmemdoctor.source import sites
from shmemdoctor.system.monkeypatches import Monkeypatches
from shmemdoctor.tensors import marks

if TYPE_CHECKING:
    from shmemdoctor.virtual_gpu.reads import Reads

_ENGINES = ("vllm", "sglang")
_GENERATED = frozenset([marks.Origin("generated", "what the engine generates", "its model does not run here")])
# These take a step's results off the GPU. Any other read in an engine is judged like a program's.
_COLLECTS = re.compile(
    r"vllm\.v1\.(outputs|serial_utils|engine\.(logprobs|output_processor)|worker\.gpu\.(async_utils|spec_decode\.utils)):.*"
    r"|vllm\.v1\.\S+:(get_output|parse_output|_to_list|update_async_\w+|_get_(draft_token_ids_cpu|valid_sampled_\w+))"
    r"|sglang\.srt\.managers\.\S*(output_processor_mixin|result_processor|output_streamer):.*"
)
# None of these changes what an engine launches. They spare it what needs a real driver, or this machine's tools.
_SWITCHES = {
    "HUMMING_DISABLE_PARALLEL_BUILD": "1",  # importing it would build for minutes
    "VLLM_HAS_FLASHINFER_CUBIN": "1",  # or FlashInfer would count as missing where there is no nvcc
    "VLLM_DISABLE_PYNCCL": "1",  # so ranks talk through torch
    "VLLM_ALLREDUCE_USE_SYMM_MEM": "0",
    "SGLANG_UNIFIED_RADIX_TREE_CORE_BACKEND": "python",  # the other makes its tensors in Rust
}
_ANSWERS = {
    "vllm.entrypoints.llm:LLM": "generate chat beam_search encode embed classify score reward wait_for_completion",
    "vllm.v1.engine.llm_engine:LLMEngine": "step",
    "vllm.v1.engine.async_llm:AsyncLLM": "generate encode",
    "sglang.srt.entrypoints.engine:Engine": "generate async_generate encode async_encode rerank score async_score",
}


def is_at_work() -> bool:
    """Tells whether the running code is an engine's own, or was generated from that."""
    return _is_engines(next(sites.authored_frames(), None))


def _is_engines(frame: FrameType | None) -> bool:
    return frame is not None and str(frame.f_globals.get("__name__")).partition(".")[0] in _ENGINES


def is_collecting() -> bool:
    """Tells whether the running code is an engine's, and takes a step's results off the GPU."""
    frame = sites.user_frame()
    while frame and frame.f_code.co_name.endswith(("comp>", "<genexpr>")):
        frame = frame.f_back
    return bool(frame and _COLLECTS.fullmatch(f"{frame.f_globals.get('__name__')}:{frame.f_code.co_name}"))


def follow_engines(patches: Monkeypatches, round_: Round, reads: "Reads") -> None:
    def answer(original: Any, *arguments: Any, **options: Any) -> Any:
        caller = next(sites.frames())
        result = original(*arguments, **options)
        if not _is_engines(caller):
            reads.returned(caller, original.__name__, _GENERATED, "held")
        return result

    def start(original: Any, *arguments: Any, **options: Any) -> None:
        with round_.starting_up():
            original(*arguments, **options)

    os.environ.update(_SWITCHES)
    # Where a release lacks one of these, what the hook would have spared is a gap.
    hooks: list[tuple[str, str, Callable[..., Any]]] = [
        *((owner, methods, answer) for owner, methods in _ANSWERS.items()),
        ("vllm.v1.engine.core:EngineCore", "__init__", start),
        ("vllm.v1.core.sched.scheduler:Scheduler", "update_from_output", _step_of_vllm),
        # Without virtual memory, vLLM allocates the same cache all at once.
        ("vllm.utils.vmm_driver", "vmm_unavailable_reason", lambda *_: "the GPU is virtual"),
        ("sglang.srt.managers.scheduler:Scheduler", "__init__", start),
        ("sglang.srt.distributed.parallel_state:GroupCoordinator", "__init__", _group_of_sglang),
        ("sglang.srt.model_executor.model_runner:ModelRunner", "sample", _sample_of_sglang),
        # One kernel for many copies would give each the marks of all. SGLang then leaves them to torch.
        ("sglang.kernels.ops.memory.small_copy", "try_small_copy", lambda *_: False),
    ]
    for owner, names, wrapper in hooks:
        patches.wrap_when_imported(owner, names, wrapper)


def _ordinary_token(vocabulary: int) -> int:
    """The tokens that end a request lie at either end. Ending early would leave decoding unchecked."""
    return vocabulary // 2


def _step_of_vllm(update: Any, scheduler: Any, step: Any, output: Any, *rest: Any, **options: Any) -> Any:
    """A kernel would also have counted each request's tokens: one, or none before the end of its prompt."""
    token, cached = _ordinary_token(scheduler.vllm_config.model_config.get_vocab_size()), step.scheduled_cached_reqs
    computed = {one.req_id: one.num_computed_tokens for one in step.scheduled_new_reqs}
    computed |= zip(cached.req_ids, cached.num_computed_tokens, strict=True)
    for index, name in enumerate(output.req_ids if output.sampled_token_ids else ()):
        request = scheduler.requests.get(name)
        if request and request.sampling_params and name in computed:
            is_due = computed[name] + step.num_scheduled_tokens[name] >= request.num_tokens
            output.sampled_token_ids[index] = [token] if is_due else []
    return update(scheduler, step, output, *rest, **options)


def _group_of_sglang(make: Any, *arguments: Any, **options: Any) -> None:
    make(*arguments, **{**options, "use_pynccl": False, "use_custom_allreduce": False})


def _sample_of_sglang(sample: Any, runner: Any, *arguments: Any, **options: Any) -> Any:
    return torch.full_like(sample(runner, *arguments, **options), _ordinary_token(runner.model_config.vocab_size))
