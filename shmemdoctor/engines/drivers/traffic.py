"""Holds what the drivers of the serving engines share: the requests to send, and what counts as a refusal."""

import contextlib
import itertools
import re
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import torch
from driving import refuse, unknown

NEW_TOKENS = 3
GREEDY: dict[str, float] = {"temperature": 0}
SAMPLED: dict[str, float] = {"temperature": 0.7, "top_k": 20, "top_p": 0.9}
OTHER_MEDIA = "images and sound, which need more of the model than its config"
# An engine chooses its tiles by the tokens of a step. Its CUDA graphs cover the smaller steps, and these the rest.
_STEPS = (100, 600, 1024, 1536, 2048, 3072, 4096)
_BATCHES = (3, 16, 64, 256)
_SHORT, _ODD = 7, 1001
_REFUSES = (ValueError, NotImplementedError, RuntimeError, AssertionError)
_MACHINERY = re.compile(r"/(torch|triton|shmemdoctor|cutlass|tvm_ffi|lib/python[\d.]+(?=/(?!\w+-packages)))/")
_OF_A_LIMIT = re.compile(r"support|require|capabilit|dtype|divisible|memory|architecture|must|only", re.IGNORECASE)
_OF_THIS_MACHINE = re.compile(r"nvcc|CUDA_HOME|toolkit|driver|real GPU|tokenizer|processor|NCCL|See root", re.I)


class Wave(NamedTuple):
    """Holds batches of prompts, each of which is answered before the next is sent."""

    name: str
    batches: list[list[list[int]]]


def waves(vocabulary: int, context: int, step: int) -> Iterator[Wave]:
    """`context` is the most tokens of a request, and `step` the most that the engine takes at once."""
    longest, numbers = context - NEW_TOKENS - 8, itertools.count()

    def prompt(length: int) -> list[int]:
        """Each starts differently, so that the cache of prefixes does not shorten it."""
        start = [vocabulary // 4 + digit for digit in divmod(next(numbers), 32)]
        return (start + [vocabulary // 2] * length)[: min(length, longest)]

    def filling(tokens: int) -> list[list[int]]:
        return [prompt(min(longest, left)) for left in range(tokens, 0, -longest)]

    yield Wave(f"prefill and decoding of {_SHORT} tokens", [[prompt(_SHORT)]])
    steps = [*(tokens for tokens in _STEPS if tokens < step), step]
    yield Wave(f"prefills of {steps[0]} to {step} tokens", list(map(filling, steps)))
    long = prompt(step + _ODD)
    again = long[: len(long) // 2] + prompt(len(long) // 4)
    yield Wave(f"a prompt of {len(long)} tokens, and one that shares its start", [[long], [again, prompt(_SHORT)]])
    batches = [[prompt(_SHORT + number % 32) for number in range(size)] for size in _BATCHES]
    yield Wave(f"decoding of {_BATCHES[0]} to {_BATCHES[-1]} requests at once", batches)


def require_build_for_vendor(engine: str) -> None:
    """An engine's build for one vendor says nothing of its build for the other."""
    is_for_amd = Path(torch.__file__).with_name("lib").joinpath("libtorch_hip.so").exists()
    if is_for_amd != bool(torch.version.hip):
        installed, needed = ("ROCm", "CUDA") if is_for_amd else ("CUDA", "ROCm")
        unknown(f"this is {engine}'s build for {installed}: install shmemdoctor beside its build for {needed}")
        raise SystemExit


@contextlib.contextmanager
def telling_of_refusal(other_attention: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        refuse_for(error, other_attention)
        raise


def refuse_for(error: BaseException, other_attention: str) -> None:
    """Refuses if the engine has raised the error on purpose. Any other may be this machine's fault, or the check's."""
    while type(error) is Exception and error.__context__:  # it only adds advice
        error = error.__context__
    frames = traceback.extract_tb(error.__traceback__)
    is_raised = (frames[-1].line or "").startswith(("raise ", "assert ")) and not _MACHINERY.search(frames[-1].filename)
    if re.fullmatch(r"'sm_\d+a?'", str(error)) and "/cutlass/" in "".join(frame.filename for frame in frames):
        refuse(f"it uses kernels in CuTe DSL, which cannot compile for {error.args[0]}")
    is_invalid = type(error).__name__ == "ValidationError" or "no kernel image" in str(error)
    reason = re.sub(r"(?s)^\d+ validation errors? for.*?error, |\[type=.*", "", str(error)).strip()
    is_on_purpose = is_invalid or (isinstance(error, _REFUSES) and is_raised and _OF_A_LIMIT.search(reason))
    if is_on_purpose and not _OF_THIS_MACHINE.search(reason):
        is_of_attention = any(re.search(r"/attention/\S*flashinfer", frame.filename) for frame in frames)
        advice = f" That is FlashInfer's attention, so try `-- --attention-backend {other_attention}`."
        refuse(f"{reason[:400]}{advice if is_of_attention else ''}")
