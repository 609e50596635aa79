"""fla-core's attention, forward and backward, against torch's own: attention.py HEAD_DIM [--compare]"""

import sys

import torch
from fla.ops.attn import parallel_attn

inputs = [
    torch.randn(1, 512, 2, int(sys.argv[1]), device="cuda", dtype=torch.bfloat16, requires_grad=True) for _ in range(3)
]
upstream = torch.randn_like(inputs[0])
output = parallel_attn(*inputs)
actual = [output, *torch.autograd.grad(output, inputs, upstream)]

if "--compare" in sys.argv:
    heads_first = [tensor.float().transpose(1, 2) for tensor in inputs]
    output = torch.nn.functional.scaled_dot_product_attention(*heads_first, is_causal=True).transpose(1, 2)
    expected = [output, *torch.autograd.grad(output, inputs, upstream.float())]
    for name, one, other in zip(("output", "dq", "dk", "dv"), actual, expected, strict=True):
        error = ((one.float() - other).norm() / other.float().norm()).item()
        print(f"{name}: relative error {error:.2g}")
        assert error < 0.01
