"""A kernel in CuTe DSL that asks for 128 KiB of shared memory."""

import torch
from cutlass import cute
from cutlass.cute.runtime import from_dlpack


@cute.kernel
def double(values: cute.Tensor):
    lane, _, _ = cute.arch.thread_idx()
    values[lane] = 2 * values[lane]


@cute.jit
def launch(values: cute.Tensor):
    double(values).launch(grid=(1, 1, 1), block=(64, 1, 1), smem=128 * 1024)


launch(from_dlpack(torch.ones(64, device="cuda")))
