"""Words what a user can change without shmemdoctor's help, to cure one failure."""

import re
from collections.abc import Iterator

from shmemdoctor.explaining.failures import Failure
from shmemdoctor.explaining.known_errors import TOPICS

_SMALLER_IN_TRITON = (
    "Edit the kernel's launch or its autotune configs: halve a tile such as BLOCK_M, or lower num_stages if it is "
    "above 1. Then check the results, since not every tile may change."
)
_SMALLER_IN_JAX = (
    "Give the Pallas kernel smaller blocks or fewer stages. If XLA made the kernel, try "
    "XLA_FLAGS=--xla_gpu_enable_triton_gemm=false."
)
_SMALLER_IN_TVM = (
    "Compile the model again on the GPU that is to run it, or with another quantization, which takes other kernels. "
    "TVM has built this one into a library, where it cannot be healed."
)
_SMALLER_IN_A_LIBRARY = "Use a smaller tile or head size if the library has such a setting, or else another backend."
_FLEX = 'Pass smaller tiles to flex_attention, as in kernel_options={"BLOCK_M": 32, "BLOCK_N": 32, "num_stages": 1}.'
_FLEX_BACKWARD = (
    'Pass smaller tiles to flex_attention, as in kernel_options={"BLOCK_M1": 32, "BLOCK_N1": 32, "BLOCK_M2": 32, '
    '"BLOCK_N2": 32, "bwd_num_stages": 1}.'
)
_OWN_ADVICE = re.compile(
    r"(?:\b(?:try|consider|please) (?:to )?|(?<=[.;,] ))"
    r"(?:lower|reduc|decreas|us(?:e|ing) (?:a )?smaller)\w* [^.;(]{1,80}",
    re.IGNORECASE,
)
_ATTENTION = re.compile(r"attn|attention|mha|flash", re.IGNORECASE)
_TEMPLATE_NUMBER = re.compile(r"[<,] ?(?:\([\w ]+\))?(\d{1,9})[ul]{0,3}(?=[,>])")
_WIDEST_ELEMENT = 16


def by_hand(failure: Failure) -> Iterator[str]:
    """Yields at least one remedy, best first."""
    topic, abilities = failure.topic, failure.abilities
    if dtype := failure.seen.said.dtype:
        advice = dtype.advice[0].upper() + dtype.advice[1:]
        yield f"{advice}. A program often takes its dtype from a setting, or from the model's file."
    elif topic == "host" and "leaked" in failure.seen.message:
        yield "Look for an earlier error, since a process that died leaves this behind."
    elif topic == "launch_resources" and abilities.compiles_with_triton:
        yield TOPICS["threads"].by_hand
    elif topic == "refused_launch":
        yield _SMALLER_IN_TVM if failure.is_tvm else abilities.by_hand or TOPICS[topic].by_hand
    elif failure.seen.said.kind != "shared_memory" or topic == "no_opt_in":
        yield TOPICS[topic].by_hand
    else:
        yield from _for_shared_memory(failure)


def _for_shared_memory(failure: Failure) -> Iterator[str]:
    seen, origin, kernel = failure.seen, failure.origin, inductors_kernel(failure)
    operator = seen.caller.operator
    if origin == "inductor" and ("flex" in kernel or re.match(r"triton_tem_(?!.*(?:mm|conv))", kernel)):
        flex = _FLEX_BACKWARD if seen.caller.direction == "backward" else _FLEX
        flex += " These values are an example, and were not compiled."
        yield flex if "flex" in kernel else f"{flex} A kernel with this name is usually flex attention's."
    elif origin == "inductor" and kernel.startswith("triton_per_"):
        yield (
            'Torch made this reduction, so it has no tile of yours. Give torch.compile options={"triton.'
            'persistent_reductions": False}, split it with torch._dynamo.graph_break(), or try another torch.'
        )
    elif origin == "triton":
        yield _SMALLER_IN_TRITON
    elif failure.abilities.by_hand:
        yield failure.abilities.by_hand
    elif origin == "jax":
        yield _SMALLER_IN_JAX
    elif failure.is_tvm:
        yield _SMALLER_IN_TVM
    elif own_advice := _OWN_ADVICE.search(seen.message):
        yield f'Do as the error says: "{own_advice[0].strip()}".'
    elif operator and not TOPICS[failure.topic].by_hand and not _ATTENTION.search(operator):
        yield (
            f"Turn off the feature that calls the operator {operator}, give it smaller sizes, or try a newer release "
            f"of {seen.caller.library or 'its library'}. The operator is compiled C++, which cannot be healed."
        )
    else:
        yield from _by_template(failure)
        yield TOPICS[failure.topic].by_hand or _SMALLER_IN_A_LIBRARY


def _by_template(failure: Failure) -> Iterator[str]:
    """A kernel that is compiled for each input has the input's size among its template arguments."""
    said = failure.seen.said
    for number in filter(None, map(int, _TEMPLATE_NUMBER.findall(failure.signature or ""))):
        each, rest = divmod(said.required or 0, number)
        if said.available and not rest and 0 < each <= _WIDEST_ELEMENT:
            yield (
                f"Lower the size that is {number} in this kernel's template arguments to {said.available // each} "
                f"or less: the need is exactly {each} bytes for each. "
                "If it counts rows or tokens, use a smaller batch."
            )
            return


def inductors_kernel(failure: Failure) -> str:
    """Returns the kernel's name, or "flex" where the traceback shows that it is flex attention's."""
    is_in_flex = re.search(r"flex_(?:attention|decoding)", failure.seen.frames_text)
    kernel = failure.kernel or ""
    return "flex" if is_in_flex and not re.match(r"triton_(?:per|red|poi)_", kernel) else kernel
