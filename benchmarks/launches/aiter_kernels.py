"""This script runs one Triton operator of AMD's AITER, without its compiled extensions."""

import torch
from scenario import differentiate, enter_empty, ints, main, offsets, page_table, randn, scenario, stretched

enter_empty("aiter.ops.triton")

NEW, CACHED = stretched(200, 37, 675, 310, 540), stretched(130, 400, 0, 0, 60)
TOTAL = [new + cached for new, cached in zip(NEW, CACHED, strict=True)]
HEADS, KV_HEADS = 32, 4


@scenario
def unified(dim, dtype):
    """AITER takes its large tile from 256 new tokens on, which the longest sequence has at every length."""
    from aiter.ops.triton.unified_attention import unified_attention

    table, pages = page_table(TOTAL, 16)
    q = randn(sum(NEW), HEADS, dim, dtype=dtype)
    k, v = (randn(pages, 16, KV_HEADS, dim, dtype=dtype) for _ in range(2))
    out = torch.zeros_like(q)
    lengths = offsets(NEW), max(NEW), ints(TOTAL), max(TOTAL)
    unified_attention(q, k, v, out, *lengths, dim**-0.5, True, (-1, -1), table, 0, None, None, None)
    return [out]


@scenario
def prefill(dim, dtype):
    from aiter.ops.triton.prefill_attention import context_attention_fwd

    q, k, v = (randn(sum(NEW), heads, dim, dtype=dtype) for heads in (HEADS, KV_HEADS, KV_HEADS))
    out = torch.zeros_like(q)
    context_attention_fwd(q, k, v, out, offsets(NEW)[:-1], ints(NEW), max(NEW))
    return [out]


@scenario
def attention(dim, dtype):
    """AITER has the configs of this kernel only for MI300X and MI350X."""
    from aiter.ops.triton.mha import flash_attn_func

    q, k, v = (randn(2, *stretched(600), 4, dim, dtype=dtype) for _ in range(3))
    return differentiate(lambda *leaves: flash_attn_func(*leaves, causal=True), q, k, v)


if __name__ == "__main__":
    main()
