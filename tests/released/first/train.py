"""The script that the files beside it were written for. The fixes hold a digest of its kernels: never edit them."""

import sys

import torch
import triton
import triton.language as tl


@triton.jit
def product(a, b, c, n, BM: tl.constexpr, BK: tl.constexpr):
    rows, cols = tl.program_id(0) * BM + tl.arange(0, BM)[:, None], tl.arange(0, 64)[None, :]
    total = tl.zeros((BM, 64), tl.float32)
    for start in range(0, n, BK):
        inner = start + tl.arange(0, BK)
        left = tl.load(a + rows * n + inner[None, :], mask=(rows < 128) & (inner[None, :] < n), other=0.0)
        total += tl.dot(left, tl.load(b + inner[:, None] * 64 + cols, mask=inner[:, None] < n, other=0.0))
    tl.store(c + rows * 64 + cols, total, mask=rows < 128)


def operands(dtype):
    a, b = (torch.randn(shape, dtype=dtype, device="cuda") for shape in ((128, 512), (512, 64)))
    return a, b, torch.empty(128, 64, device="cuda"), 512


def grid(meta):
    return (triton.cdiv(128, meta["BM"]),)


torch.manual_seed(0)
tuned = triton.autotune([triton.Config({"BM": 64, "BK": 128}, num_stages=depth) for depth in (5, 6)], ["n"])(product)
product[grid](*operands(torch.float16), BM=32, BK=32)
tuned[grid](*operands(torch.float16))
product[(2,)](*operands(torch.float32), BM=64, BK=256, num_stages=1)
if "dies" in sys.argv:
    sys.exit(4)
