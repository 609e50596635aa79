"""An autotuned kernel, none of whose configs fits an RTX 4090 with 64 rows."""

import sys

import torch
import triton
import triton.language as tl


@triton.autotune([triton.Config({"BK": 128}, num_stages=depth) for depth in (5, 6)], key=["K"])
@triton.jit
def deep(a, b, c, K, ROWS: tl.constexpr, BK: tl.constexpr):
    at, total = tl.arange(0, ROWS), tl.zeros((ROWS, ROWS), tl.float32)
    for start in range(0, K, BK):
        inner = start + tl.arange(0, BK)
        total += tl.dot(tl.load(a + at[:, None] * K + inner[None, :]), tl.load(b + inner[:, None] * ROWS + at[None, :]))
    tl.store(c + at[:, None] * ROWS + at[None, :], total)


rows = int(sys.argv[1])
a, b = (torch.randn(shape, dtype=torch.half, device="cuda") for shape in ((rows, 4096), (4096, rows)))
deep[(1,)](a, b, torch.empty(rows, rows, device="cuda"), 4096, ROWS=rows)
