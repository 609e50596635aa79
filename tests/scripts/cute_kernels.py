"""CuTe DSL kernels that stage `floats` values through shared memory."""

import cutlass
import torch
from cutlass import cute

try:
    from cutlass.memory import SmemAllocator
except ImportError:  # before 4.8
    from cutlass.utils import SmemAllocator


@cute.kernel
def allocating(values: cute.Tensor, floats: cutlass.Constexpr):
    lane, _, _ = cute.arch.thread_idx()
    tile = SmemAllocator().allocate_tensor(cutlass.Float32, cute.make_layout(floats), 16)
    tile[lane] = values[lane]
    cute.arch.sync_threads()
    values[lane] = tile[63 - lane]


@cute.kernel
def declaring(values: cute.Tensor, floats: cutlass.Constexpr):
    lane, _, _ = cute.arch.thread_idx()
    tile = cute.make_tensor(cute.arch.alloc_smem(cutlass.Float32, floats), cute.make_layout(floats))
    tile[lane] = values[lane]
    cute.arch.sync_threads()
    values[lane] = tile[63 - lane]


@cute.jit
def flip(values: cute.Tensor, floats: cutlass.Constexpr, smem: cutlass.Constexpr = None):
    allocating(values, floats).launch(grid=(1, 1, 1), block=(64, 1, 1), smem=smem)


@cute.jit
def flip_static(values: cute.Tensor, floats: cutlass.Constexpr, smem: cutlass.Constexpr = None):
    declaring(values, floats).launch(grid=(1, 1, 1), block=(64, 1, 1), smem=smem)


@cute.jit
def flip_twice(values: cute.Tensor, floats: cutlass.Constexpr, smem: cutlass.Constexpr = None):
    allocating(values, 64).launch(grid=(1, 1, 1), block=(64, 1, 1))  # first
    allocating(values, floats).launch(grid=(1, 1, 1), block=(64, 1, 1), smem=smem)  # second


@cute.jit
def flip_with(values: cute.Tensor, smem: cutlass.Int32):
    allocating(values, 64).launch(grid=(1, 1, 1), block=(64, 1, 1), smem=smem)


def ones():
    return torch.ones(64, device="cuda")


@cute.jit
def flip_as(values: cute.Tensor, floats: cutlass.Constexpr, launch: cutlass.Constexpr):
    allocating(values, floats).launch(**{"grid": (1, 1, 1), "block": (64, 1, 1), **dict(launch)})


@cute.jit
def flip_rows(values: cute.Tensor, rows: cutlass.Int32):
    allocating(values, 70).launch(grid=(1, rows, 1), block=(64, 1, 1))


def how(**launch):
    return tuple(launch.items())


@cute.kernel
def reversing(source: cute.Tensor, target: cute.Tensor):
    lane, row, width = cute.arch.thread_idx()[0], cute.arch.block_idx()[0], source.shape[1]
    tile = SmemAllocator().allocate_tensor(cutlass.Float32, cute.make_layout(width), 16)
    for column in range(lane, width, 256):
        tile[column] = source[row, column]
    cute.arch.sync_threads()
    for column in range(lane, width, 256):
        target[row, column] = tile[width - 1 - column]


@cute.jit
def reverse(source: cute.Tensor, target: cute.Tensor):
    reversing(source, target).launch(grid=(source.shape[0], 1, 1), block=(256, 1, 1))
