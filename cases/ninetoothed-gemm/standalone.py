"""A small fp32 product A·Bᵀ, autotuned the way a code generator tuned it.

The generator drew two tiles at random and gave both seven stages, a depth that it derived from the GPU's shared
memory without looking at the tile. Each stage holds one tile of A and one of B, however small the matrices are.
"""

import torch
import triton
import triton.language as tl

M, N, K = 10, 1024, 128


@triton.autotune(
    configs=[
        triton.Config({"BLOCK_SIZE_M": 64, "BLOCK_SIZE_N": 64, "BLOCK_SIZE_K": 512}, num_warps=8, num_stages=7),
        triton.Config({"BLOCK_SIZE_M": 32, "BLOCK_SIZE_N": 256, "BLOCK_SIZE_K": 64}, num_warps=8, num_stages=7),
    ],
    key=["m", "n", "k"],
)
@triton.jit
def gemm(
    a_ptr,  # [m, k]
    b_ptr,  # [n, k]
    c_ptr,  # [m, n]
    m,
    n,
    k,
    BLOCK_SIZE_M: tl.constexpr,
    BLOCK_SIZE_N: tl.constexpr,
    BLOCK_SIZE_K: tl.constexpr,
):
    rows = tl.program_id(0) * BLOCK_SIZE_M + tl.arange(0, BLOCK_SIZE_M)[:, None]
    cols = tl.program_id(1) * BLOCK_SIZE_N + tl.arange(0, BLOCK_SIZE_N)[None, :]

    c = tl.zeros((BLOCK_SIZE_M, BLOCK_SIZE_N), dtype=tl.float32)
    for start in range(0, k, BLOCK_SIZE_K):
        inner = start + tl.arange(0, BLOCK_SIZE_K)
        a = tl.load(a_ptr + rows * k + inner[None, :], mask=(rows < m) & (inner[None, :] < k), other=0.0)
        b = tl.load(b_ptr + cols * k + inner[:, None], mask=(cols < n) & (inner[:, None] < k), other=0.0)
        c = tl.dot(a, b, c)

    tl.store(c_ptr + rows * n + cols, c, mask=(rows < m) & (cols < n))


def make_inputs(device: str) -> tuple[torch.Tensor, ...]:
    generator = torch.Generator().manual_seed(0)
    a = torch.randn(M, K, generator=generator)
    b = torch.randn(N, K, generator=generator) * K**-0.5
    return a.to(device), b.to(device)


def run(device: str = "cuda") -> tuple[torch.Tensor, ...]:
    a, b = make_inputs(device)
    c = torch.empty(M, N, device=device)
    gemm[lambda meta: (triton.cdiv(M, meta["BLOCK_SIZE_M"]), triton.cdiv(N, meta["BLOCK_SIZE_N"]))](a, b, c, M, N, K)
    return (c,)


def reference(device: str = "cuda") -> tuple[torch.Tensor, ...]:
    a, b = make_inputs(device)
    return (a @ b.T,)


if __name__ == "__main__":
    run()
