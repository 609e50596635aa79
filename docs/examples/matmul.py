"""A matrix product whose tiles are too large for an RTX 4090."""

import torch
import triton
import triton.language as tl


@triton.jit
def matmul(a, b, c, K, ROWS: tl.constexpr, BLOCK_K: tl.constexpr):
    rows = tl.arange(0, ROWS)
    total = tl.zeros((ROWS, ROWS), tl.float32)
    for start in range(0, K, BLOCK_K):
        inner = start + tl.arange(0, BLOCK_K)
        left = tl.load(a + rows[:, None] * K + inner[None, :])
        right = tl.load(b + inner[:, None] * ROWS + rows[None, :])
        total += tl.dot(left, right)
    tl.store(c + rows[:, None] * ROWS + rows[None, :], total)


a = torch.randn(32, 4096, device="cuda", dtype=torch.half)
b = torch.randn(4096, 32, device="cuda", dtype=torch.half)
c = torch.empty(32, 32, device="cuda")
matmul[(1,)](a, b, c, 4096, ROWS=32, BLOCK_K=1024, num_stages=1)
