"""This script runs one Triton operator of vLLM, without the engine or its compiled extensions."""

import enum
from unittest.mock import Mock

import torch
import triton
import triton.language as tl
from scenario import enter_empty, ints, main, offsets, page_table, randn, scenario, stretched, stub, zeros

NEW, CACHED = stretched(200, 37, 275), stretched(130, 400, 0)
TOTAL = [new + cached for new, cached in zip(NEW, CACHED, strict=True)]
HEADS, KV_HEADS = 16, 2


class Platform:
    """This class answers vLLM's questions about the GPU from torch."""

    def is_rocm(self):
        return torch.version.hip is not None

    def is_cuda(self):
        return not self.is_rocm()

    def is_cuda_alike(self):
        return True

    def is_xpu(self):
        return False

    def fp8_dtype(self):
        return torch.float8_e4m3fn

    def get_device_capability(self):
        return torch.cuda.get_device_capability()

    def has_device_capability(self, capability):
        return self.get_device_capability() >= divmod(capability, 10)

    def is_device_capability_family(self, capability):
        return self.get_device_capability()[0] == capability // 10


enter_empty("vllm.utils", "vllm.v1.attention.ops", "vllm.v1.attention.backends", "vllm.model_executor.layers")
stub("vllm.envs", VLLM_BATCH_INVARIANT=False)
stub("vllm.logger", init_logger=lambda _: Mock())
stub("vllm.platforms", current_platform=Platform())
stub("vllm.triton_utils", triton=triton, tl=tl)
stub("vllm.v1.attention.backends.utils", PAD_SLOT_ID=-1)
stub(
    "vllm.v1.kv_cache_interface",
    KVQuantMode=enum.IntEnum(
        "KVQuantMode", "NONE FP8_PER_TENSOR INT8_PER_TOKEN_HEAD FP8_PER_TOKEN_HEAD INT4_PER_TOKEN_HEAD", start=0
    ),
)
stub("vllm._custom_ops")


def prefill_with_prefix(dim, dtype, **options):
    from vllm.v1.attention.ops.prefix_prefill import context_attention_fwd

    table, pages = page_table(TOTAL, 16)
    q, k, v = (randn(sum(NEW), heads, dim, dtype=dtype) for heads in (HEADS, KV_HEADS, KV_HEADS))
    pack = 16 // dtype.itemsize
    k_cache = randn(pages, KV_HEADS, dim // pack, 16, pack, dtype=dtype)
    v_cache = randn(pages, KV_HEADS, dim, 16, dtype=dtype)
    out, one = torch.zeros_like(q), torch.ones((), device="cuda")
    context_attention_fwd(
        q,
        k,
        v,
        out,
        "auto",
        k_cache,
        v_cache,
        table,
        offsets(NEW),
        ints(TOTAL),
        max(TOTAL),
        max(NEW),
        one,
        one,
        **options,
    )
    return [out]


@scenario
def prefix_prefill(dim, dtype):
    return prefill_with_prefix(dim, dtype)


@scenario
def prefix_prefill_alibi(dim, dtype):
    return prefill_with_prefix(dim, dtype, alibi_slopes=2 ** (-8 * torch.arange(1, HEADS + 1, device="cuda") / HEADS))


@scenario
def prefill(dim, dtype):
    from vllm.v1.attention.ops.triton_prefill_attention import context_attention_fwd

    q, k, v = (randn(sum(NEW), heads, dim, dtype=dtype) for heads in (HEADS, KV_HEADS, KV_HEADS))
    out = torch.zeros_like(q)
    context_attention_fwd(q, k, v, out, offsets(NEW)[:-1], ints(NEW), max(NEW))
    return [out]


@scenario
def unified(dim, dtype):
    from vllm.v1.attention.ops.triton_unified_attention import unified_attention

    table, pages = page_table(TOTAL, 16)
    q = randn(sum(NEW), HEADS, dim, dtype=dtype)
    k, v = (randn(pages, 16, KV_HEADS, dim, dtype=dtype) for _ in range(2))
    out = torch.zeros_like(q)
    unified_attention(
        q,
        k,
        v,
        out,
        offsets(NEW),
        max(NEW),
        ints(TOTAL),
        max(TOTAL),
        dim**-0.5,
        True,
        (-1, -1),
        table,
        0,
        None,
        None,
        None,
    )
    return [out]


@scenario
def paged_decode(dim, dtype):
    """Pages hold 128 tokens, the largest tile that this kernel takes, which hybrid models reach."""
    from vllm.v1.attention.ops.chunked_prefill_paged_decode import chunked_prefill_paged_decode

    stub("vllm.platforms.rocm", use_rocm_custom_paged_attention=lambda *_, **__: False)
    page, pack = 128, 16 // dtype.itemsize
    table, pages = page_table(TOTAL, page)
    q, k, v = (randn(len(TOTAL), heads, dim, dtype=dtype) for heads in (HEADS, KV_HEADS, KV_HEADS))
    k_cache = randn(pages, KV_HEADS, dim // pack, page, pack, dtype=dtype)
    v_cache = randn(pages, KV_HEADS, dim, page, dtype=dtype)
    out, one = torch.zeros_like(q), torch.ones((), device="cuda")
    chunked_prefill_paged_decode(
        q, k, v, out, "auto", k_cache, v_cache, table, offsets([1] * len(TOTAL)), ints(TOTAL), max(TOTAL), 1, one, one
    )
    return [out]


@scenario
def mla_decode(rank, dtype):
    """The size is the latent rank, to which 64 rotary channels are added."""
    from vllm.v1.attention.ops.triton_decode_attention import decode_attention_fwd

    table, pages = page_table(TOTAL, 16)
    batch, splits = len(TOTAL), 4
    q, cache = randn(batch, HEADS, rank + 64, dtype=dtype), randn(pages, 16, 1, rank + 64, dtype=dtype)
    out, lse = zeros(batch, HEADS, rank, dtype=dtype), zeros(batch, HEADS, dtype=dtype)
    partial = zeros(batch, HEADS, splits, rank + 1)
    decode_attention_fwd(
        q, cache, cache[..., :rank], out, lse, table, ints(TOTAL), partial, splits, 192**-0.5, 16, is_mla=True
    )
    return [out, lse]


@scenario
def lightning(dim, dtype):
    from vllm.model_executor.layers.lightning_attn import lightning_attention

    q, k, v = (randn(1, 8, *stretched(600), dim, dtype=dtype, scale=0.3) for _ in range(3))
    return list(lightning_attention(q, k, v, 0.5 ** torch.arange(1, 9, device="cuda")))


if __name__ == "__main__":
    main()
