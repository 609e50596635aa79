"""A program whose second launch depends on what its first has computed."""

import torch
import triton
import triton.language as tl


@triton.jit
def count(out, BLOCK: tl.constexpr):
    lanes = tl.arange(0, BLOCK)
    tl.store(out + lanes, lanes)


lengths = torch.empty(512, device="cuda", dtype=torch.int32)
count[(1,)](lengths, BLOCK=32)
longest = int(lengths[:32].max())
count[(1,)](lengths, BLOCK=triton.next_power_of_2(4 * longest))
