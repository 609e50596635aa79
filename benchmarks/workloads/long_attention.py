"""Attention with 16 heads of 256 channels, in tiles that no consumer GPU can hold: long_attention.py TOKENS"""

import sys

import torch
import triton
import triton.language as tl


@triton.jit
def attend(queries, keys, values, out, tokens, DIM: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr):
    channels = tl.program_id(1).to(tl.int64) * tokens * DIM + tl.arange(0, DIM)[None, :]
    rows = (tl.program_id(0) * ROWS + tl.arange(0, ROWS))[:, None] * DIM + channels
    query, weighted = tl.load(queries + rows), tl.zeros((ROWS, DIM), tl.float32)
    top, mass = tl.full((ROWS,), -1e30, tl.float32), tl.zeros((ROWS,), tl.float32)
    for first in range(0, tokens, KEYS):
        seen = (first + tl.arange(0, KEYS))[:, None] * DIM + channels
        logits = tl.dot(query, tl.load(keys + seen).T) * DIM**-0.5
        new_top = tl.maximum(top, tl.max(logits, 1))
        shares, fade = tl.exp(logits - new_top[:, None]), tl.exp(top - new_top)
        weighted = weighted * fade[:, None] + tl.dot(shares.to(tl.float16), tl.load(values + seen))
        top, mass = new_top, mass * fade + tl.sum(shares, 1)
    tl.store(out + rows, (weighted / mass[:, None]).to(tl.float16))


tokens = int(sys.argv[1])
tensors = [torch.randn(16, tokens, 256, device="cuda", dtype=torch.float16) for _ in range(4)]
attend[(tokens // 128, 16)](*tensors, tokens, DIM=256, ROWS=128, KEYS=128, num_warps=8, num_stages=2)
