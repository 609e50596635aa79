"""The block-sparse products behind MegaBlocks, forward and backward."""

import stk
import torch

topology = stk.random.mask(1024, 1024, sparsity=0.5, blocking=128).to("cuda")
x, up, down = (torch.randn(1024, 1024, device="cuda", dtype=torch.float16, requires_grad=True) for _ in range(3))
result = stk.ops.dsd(stk.ops.sdd(x, up, topology), down)
result.backward(torch.randn_like(result))
