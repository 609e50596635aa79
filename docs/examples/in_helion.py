"""A matrix product in Helion, with too many stages for an RTX 4090."""

import helion
import helion.language as hl
import torch


@helion.kernel(config=helion.Config(block_sizes=[64, 64, 128], num_stages=5))
def matmul(a, b):
    out = a.new_empty(a.size(0), b.size(1))
    for rows, columns in hl.tile(out.size()):
        total = hl.zeros([rows, columns], dtype=torch.float32)
        for inner in hl.tile(a.size(1)):
            total = hl.dot(a[rows, inner], b[inner, columns], acc=total)
        out[rows, columns] = total.to(out.dtype)
    return out


a = torch.randn(1024, 1024, device="cuda", dtype=torch.half)
matmul(a, a)
