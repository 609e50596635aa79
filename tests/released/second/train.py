"""The program for which the second release wrote fixes.toml, for an RTX 4090 and an MI300X."""

import torch
import triton
import triton.language as tl


@triton.jit
def product(a, b, c, K, ROWS: tl.constexpr, BK: tl.constexpr):
    at, total = tl.arange(0, ROWS), tl.zeros((ROWS, ROWS), tl.float32)
    for start in range(0, K, BK):
        inner = start + tl.arange(0, BK)
        left, right = tl.load(a + at[:, None] * K + inner[None, :]), tl.load(b + inner[:, None] * ROWS + at[None, :])
        total += tl.dot(left, right)
    tl.store(c + at[:, None] * ROWS + at[None, :], total)


a, b = (torch.randn(shape, dtype=torch.half, device="cuda") for shape in ((32, 4096), (4096, 32)))
product[(1,)](a, b, torch.empty(32, 32, device="cuda"), 4096, ROWS=32, BK=2048, num_stages=1)
