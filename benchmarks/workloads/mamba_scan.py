"""Mamba-2's chunked scan from mamba-ssm, forward and backward: mamba_scan.py HEAD_DIM DTYPE"""

import importlib.util
import sys

import torch

# The package's __init__ needs its CUDA extension, which the Triton kernels do not.
sys.modules["mamba_ssm"] = importlib.util.module_from_spec(importlib.util.find_spec("mamba_ssm"))
from mamba_ssm.ops.triton.ssd_combined import mamba_chunk_scan_combined  # noqa: E402

head_dim, dtype = int(sys.argv[1]), getattr(torch, sys.argv[2])
batch, length, heads, state = 2, 512, 4, 128


def leaf(*shape, dtype=dtype):
    return torch.randn(shape, device="cuda", dtype=dtype, requires_grad=True)


inputs, steps = leaf(batch, length, heads, head_dim), leaf(batch, length, heads)
decay = -leaf(heads, dtype=torch.float32).exp()
into, out_of = leaf(batch, length, 1, state), leaf(batch, length, 1, state)
result = mamba_chunk_scan_combined(
    inputs, steps, decay, into, out_of, 256, D=leaf(heads), dt_bias=leaf(heads), dt_softplus=True
)
result.backward(torch.randn_like(result))
