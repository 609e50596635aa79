"""Kernels in TileLang, for the tests' scripts."""

import tilelang
import tilelang.language as T
import torch


@tilelang.jit(out_idx=[-1])
def product(n, tile=64, depth=256, stages=2, threads=128):
    rows = T.dynamic("rows")

    @T.prim_func
    def gemm(A: T.Tensor((rows, n), "float16"), B: T.Tensor((n, n), "float16"), C: T.Tensor((rows, n), "float16")):
        with T.Kernel(T.ceildiv(rows, tile), T.ceildiv(n, tile), threads=threads) as (i, j):
            left = T.alloc_shared((tile, depth), "float16")
            right = T.alloc_shared((depth, tile), "float16")
            total = T.alloc_fragment((tile, tile), "float32")
            T.clear(total)
            for k in T.Pipelined(n // depth, num_stages=stages):
                T.copy(A[i * tile, k * depth], left)
                T.copy(B[k * depth, j * tile], right)
                T.gemm(left, right, total)
            T.copy(total, C[i * tile, j * tile])

    return gemm


@tilelang.jit
def reversed_rows(X, tile: int = 256):
    rows, columns = T.const("rows, columns")
    X: T.Tensor[[rows, columns], T.float32]
    Y = T.empty([rows, columns], T.float32)
    with T.Kernel(rows // tile, threads=128) as i:
        block = T.alloc_shared((tile, columns), T.float32)
        T.copy(X[i * tile, 0], block)
        for row, column in T.Parallel(tile, columns):
            Y[i * tile + row, column] = block[row, columns - 1 - column]
    return Y


@tilelang.jit(out_idx=[-1])
def staged_copy(length, width, rows=256):
    @T.prim_func
    def main(X: T.Tensor((length, width), "float32"), Y: T.Tensor((length, width), "float32")):
        with T.Kernel(length // rows, threads=128) as i:
            block = T.alloc_shared((rows, width), "float32")
            T.copy(X[i * rows, 0], block)
            T.copy(block, Y[i * rows, 0])

    return main


@tilelang.jit(out_idx=[-1])
def pipelined_copy(rows, threads=128, blocks=1, scope="shared.dyn"):
    @T.prim_func
    def main(X: T.Tensor((8, rows, 128), "float32"), Y: T.Tensor((8, rows, 128), "float32")):
        with T.Kernel(1, blocks, threads=threads):
            block = T.alloc_shared((rows, 128), "float32", scope=scope)
            for k in T.Pipelined(8, num_stages=2):
                T.copy(X[k, :, :], block)
                for row, column in T.Parallel(rows, 128):
                    Y[k, row, column] = block[rows - 1 - row, column]

    return main


def undecorated(n, tile=64, stages=2, columns=None):
    columns = columns or tile

    @T.prim_func
    def main(A: T.Tensor((128, n), "float16"), B: T.Tensor((n, n), "float16"), C: T.Tensor((128, n), "float16")):
        with T.Kernel(128 // tile, n // columns, threads=128) as (i, j):
            left, right = T.alloc_shared((tile, 256), "float16"), T.alloc_shared((256, columns), "float16")
            total = T.alloc_fragment((tile, columns), "float32")
            T.clear(total)
            for k in T.Pipelined(n // 256, num_stages=stages):
                T.copy(A[i * tile, k * 256], left)
                T.copy(B[k * 256, j * columns], right)
                T.gemm(left, right, total)
            T.copy(total, C[i * tile, j * columns])

    return main


def copier(length):
    """Its factory takes a size from the function around it, and compiles what it defines."""

    def build(rows):
        @T.prim_func
        def main(X: T.Tensor((length, 128), "float32"), Y: T.Tensor((length, 128), "float32")):
            with T.Kernel(length // rows, threads=128) as i:
                block = T.alloc_shared((rows, 128), "float32")
                T.copy(X[i * rows, 0], block)
                T.copy(block, Y[i * rows, 0])

        return tilelang.compile(main, out_idx=[-1])

    return build


def halves(rows=100, n=1024):
    return [torch.randn(size, n, device="cuda", dtype=torch.half) for size in (rows, n)]


@tilelang.jit
def counted_copy(rows):
    """Its first kernel counts the calls, and its second may be too large."""

    @T.prim_func
    def main(X: T.Tensor((rows, 128), "float32"), Y: T.Tensor((rows, 128), "float32"), calls: T.Tensor((32,), "int32")):
        with T.Kernel(1, threads=32):
            for lane in T.Parallel(32):
                calls[lane] += 1
        with T.Kernel(1, threads=128):
            block = T.alloc_shared((rows, 128), "float32")
            for row, column in T.Parallel(rows, 128):
                block[row, column] = X[row, column]
            for row, column in T.Parallel(rows, 128):
                Y[row, column] = block[rows - 1 - row, 127 - column]

    return main
