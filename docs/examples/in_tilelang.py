"""A matrix product in TileLang, with too many stages for an RTX 4090."""

import tilelang
import tilelang.language as T
import torch


@tilelang.jit(out_idx=[-1])
def matmul(n, tile=64, depth=128, stages=4):
    @T.prim_func
    def main(A: T.Tensor((n, n), "float16"), B: T.Tensor((n, n), "float16"), C: T.Tensor((n, n), "float16")):
        with T.Kernel(n // tile, n // tile, threads=128) as (i, j):
            left = T.alloc_shared((tile, depth), "float16")
            right = T.alloc_shared((depth, tile), "float16")
            total = T.alloc_fragment((tile, tile), "float32")
            T.clear(total)
            for k in T.Pipelined(n // depth, num_stages=stages):
                T.copy(A[i * tile, k * depth], left)
                T.copy(B[k * depth, j * tile], right)
                T.gemm(left, right, total)
            T.copy(total, C[i * tile, j * tile])

    return main


a = torch.randn(1024, 1024, device="cuda", dtype=torch.half)
matmul(1024)(a, a)
