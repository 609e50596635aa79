"""This script runs one Triton operator of SGLang, without the server or its compiled extensions."""

import types

import torch
import triton.language as tl
from scenario import enter_empty, ints, main, offsets, randn, scenario, stretched, stub, zeros

NEW, CACHED = stretched(200, 37, 275), stretched(130, 400, 0)
TOTAL = [new + cached for new, cached in zip(NEW, CACHED, strict=True)]
HEADS, KV_HEADS = 16, 2
SLOTS, ROWS = stretched(2048, 300)
FP8 = torch.float8_e4m3fn


def never(*_):
    return False


def quantize_rows(x, *_, **__):
    """Quantize each row to fp8 with its own scale, which SGLang does in a compiled extension."""
    scale = x.float().abs().amax(-1, keepdim=True) / torch.finfo(FP8).max
    return (x / scale).to(FP8), scale


enter_empty(
    "sglang.srt.layers.attention.triton_ops",
    "sglang.srt.layers.attention.linear",
    "sglang.srt.layers.moe.moe_runner.triton_utils",
    "sglang.srt.batch_invariant_ops",
)
stub(
    "sglang.srt.utils",
    is_cuda=lambda: torch.version.hip is None,
    is_hip=lambda: torch.version.hip is not None,
    is_cpu=never,
    cpu_has_amx_support=never,
    get_bool_env_var=never,
    get_device_name=torch.cuda.get_device_name,
    is_sm90_supported=lambda: torch.cuda.get_device_capability()[0] == 9,
)
stub(
    "sglang.srt.utils.common",
    calc_diff=None,
    get_bool_env_var=never,
    get_device_core_count=lambda: torch.cuda.get_device_properties(0).multi_processor_count,
    get_dispatch_device_backend=lambda: "CUDA",
)
stub("sglang.srt.layers.deep_gemm_wrapper.configurer", ENABLE_JIT_DEEPGEMM=False)


def slots(lengths):
    """Scatter the tokens of these sequences over the cache."""
    return ints(torch.randperm(SLOTS)[: sum(lengths)], torch.int64)


def extend_with(dim, value_dim, kv_heads, dtype):
    from sglang.srt.layers.attention.triton_ops.extend_attention import extend_attention_fwd

    q, out = randn(sum(NEW), HEADS, dim, dtype=dtype), zeros(sum(NEW), HEADS, value_dim, dtype=dtype)
    k, k_cache = (randn(rows, kv_heads, dim, dtype=dtype) for rows in (sum(NEW), SLOTS))
    v, v_cache = (randn(rows, kv_heads, value_dim, dtype=dtype) for rows in (sum(NEW), SLOTS))
    extend_attention_fwd(
        q,
        k,
        v,
        out,
        k_cache,
        v_cache,
        offsets(NEW),
        offsets(CACHED),
        slots(CACHED),
        None,
        True,
        None,
        max(NEW),
        1.0,
        1.0,
    )
    return [out]


@scenario
def extend(dim, dtype):
    return extend_with(dim, dim, KV_HEADS, dtype)


@scenario
def mla_extend(rank, dtype):
    """The size is the latent rank, to which 64 rotary channels are added."""
    return extend_with(rank + 64, rank, 1, dtype)


@scenario
def extend_unified(dim, dtype):
    from sglang.srt.layers.attention.triton_ops.extend_attention import extend_attention_fwd_unified

    q = randn(sum(NEW), HEADS, dim, dtype=dtype)
    k, v = (randn(SLOTS, KV_HEADS, dim, dtype=dtype) for _ in range(2))
    out = torch.zeros_like(q)
    extend_attention_fwd_unified(
        q, out, k, v, 1.0, 1.0, offsets(NEW), offsets(TOTAL), slots(TOTAL), ints(CACHED), max(NEW)
    )
    return [out]


@scenario
def prefill(dim, dtype):
    from sglang.srt.layers.attention.triton_ops.prefill_attention import context_attention_fwd

    q, k, v = (randn(sum(NEW), heads, dim, dtype=dtype) for heads in (HEADS, KV_HEADS, KV_HEADS))
    out = torch.zeros_like(q)
    context_attention_fwd(q, k, v, out, offsets(NEW)[:-1], ints(NEW), max(NEW))
    return [out]


@scenario
def mla_decode(rank, dtype):
    """The size is the latent rank, to which 64 rotary channels are added."""
    from sglang.srt.layers.attention.triton_ops.decode_attention import decode_attention_fwd

    batch, splits = len(TOTAL), 8
    q, cache = randn(batch, HEADS, rank + 64, dtype=dtype), randn(SLOTS, 1, rank + 64, dtype=dtype)
    out = zeros(batch, HEADS, rank, dtype=dtype)
    partial, lse = zeros(batch, HEADS, splits, rank), zeros(batch, HEADS, splits)
    decode_attention_fwd(
        q,
        cache,
        cache[..., :rank],
        out,
        offsets(TOTAL),
        slots(TOTAL),
        partial,
        lse,
        ints([splits] * batch),
        splits,
        192**-0.5,
        1.0,
        1.0,
        has_mla=True,
    )
    return [out]


@scenario
def invariant_matmul(hidden, dtype):
    """The size is the hidden size of a square projection."""
    from sglang.srt.batch_invariant_ops.batch_invariant_ops import matmul_persistent

    return [matmul_persistent(randn(ROWS, hidden, dtype=dtype), randn(hidden, hidden, dtype=dtype, scale=0.02).T)]


def sort_by_expert(choices, experts, block):
    """Group the routed tokens by expert in whole blocks, and return them with the expert of each block."""
    flat = choices.flatten().tolist()
    tokens, owners = [], []
    for expert in range(experts):
        routed = [index for index, choice in enumerate(flat) if choice == expert]
        routed += [len(flat)] * (-len(routed) % block)
        tokens += routed
        owners += [expert] * (len(routed) // block)
    return ints(tokens), ints(owners)


@scenario
def fp8_moe(hidden, dtype):
    """The size is the hidden size. This is the first product of eight fp8 experts, with the default config."""
    settings = types.SimpleNamespace(enable_deterministic_inference=False)
    stub("sglang.srt.server_args", get_global_server_args=lambda: settings)
    stub("sglang.srt.batch_invariant_ops", is_batch_invariant_mode_enabled=never)
    stub("sglang.srt.layers.moe.utils", get_moe_padding_size=lambda _: 0)
    stub(
        "sglang.srt.layers.quantization.fp8_kernel",
        scaled_fp8_quant=quantize_rows,
        per_token_group_quant_fp8=None,
        sglang_per_token_group_quant_fp8=None,
    )
    stub(
        "sglang.srt.layers.quantization.int8_kernel",
        per_token_quant_int8=None,
        per_token_group_quant_int8=None,
        sglang_per_token_group_quant_int8=None,
    )
    from sglang.srt.layers.moe.moe_runner.triton_utils.fused_moe_triton_config import get_default_config
    from sglang.srt.layers.moe.moe_runner.triton_utils.fused_moe_triton_kernels import invoke_fused_moe_kernel

    tokens, experts, top, inner = ROWS, 8, 2, 768
    config = get_default_config(tokens, experts, inner, hidden, top, "fp8_w8a8", False)
    gates, choices = torch.randn(tokens, experts).softmax(-1).topk(top)
    routed, owners = sort_by_expert(choices, experts, config["BLOCK_SIZE_M"])
    weight, scale = quantize_rows(randn(experts, 2 * inner, hidden, scale=0.02))
    out = zeros(tokens * top, 2 * inner, dtype=dtype)
    invoke_fused_moe_kernel(
        A=randn(tokens, hidden, dtype=dtype),
        B=weight,
        bias=None,
        C=out,
        A_scale=None,
        B_scale=scale,
        B_zp=None,
        topk_weights=gates.to("cuda"),
        topk_ids=ints(choices),
        sorted_token_ids=routed,
        expert_ids=owners,
        num_tokens_post_padded=ints([len(routed)]),
        mul_routed_weight=False,
        top_k=top,
        config=config,
        compute_type=getattr(tl, str(dtype).removeprefix("torch.")),
        use_fp8_w8a8=True,
        use_int8_w8a8=False,
        use_int8_w8a16=False,
        use_int4_w4a16=False,
        per_channel_quant=True,
    )
    return [out]


if __name__ == "__main__":
    main()
