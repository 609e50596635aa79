"""Small kernels for the tests' scripts."""

import torch
import triton
import triton.language as tl


@triton.jit
def copy(source, target, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(target + at, tl.load(source + at, mask=at < n), mask=at < n)


def copied(x, block=64):
    out = torch.empty_like(x)
    copy[(triton.cdiv(x.numel(), block),)](x, out, x.numel(), BLOCK=block)
    return out


@triton.jit
def matmul(a, b, c, M, N, K, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr):
    rows = tl.program_id(0) * BM + tl.arange(0, BM)[:, None]
    cols = tl.program_id(1) * BN + tl.arange(0, BN)[None, :]
    total = tl.zeros((BM, BN), tl.float32)
    for start in range(0, K, BK):
        inner = start + tl.arange(0, BK)
        left = tl.load(a + rows * K + inner[None, :], mask=(rows < M) & (inner[None, :] < K), other=0.0)
        right = tl.load(b + inner[:, None] * N + cols, mask=(cols < N) & (inner[:, None] < K), other=0.0)
        total += tl.dot(left, right)
    tl.store(c + rows * N + cols, total.to(c.dtype.element_ty), mask=(rows < M) & (cols < N))


def operands(size=256, dtype=torch.float16, device="cuda"):
    a, b = (torch.randn(size, size, dtype=dtype, device=device) for _ in range(2))
    return a, b, torch.empty_like(a), size, size, size


def tiles(meta):
    return triton.cdiv(meta["M"], meta["BM"]), triton.cdiv(meta["N"], meta["BN"])


def tile(m, n, k, stages, warps=4, **options):
    return triton.Config({"BM": m, "BN": n, "BK": k}, num_stages=stages, num_warps=warps, **options)


def overflow():
    """Needs 128 KiB or more wherever loads are pipelined."""
    matmul[tiles](*operands(), BM=64, BN=64, BK=128, num_stages=5)
