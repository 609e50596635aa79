"""The backward kernel of mamba-ssm that the report names, with fp32 heads of 128."""

import importlib.util
import sys

import torch

# The package's __init__ needs its CUDA extension, which the Triton kernels do not.
sys.modules["mamba_ssm"] = importlib.util.module_from_spec(importlib.util.find_spec("mamba_ssm"))
from mamba_ssm.ops.triton.ssd_chunk_state import _chunk_state_bwd_db  # noqa: E402

BATCH, CHUNKS, CHUNK, HEADS, HEAD_DIM, STATE = 2, 2, 256, 4, 128, 128

inputs = torch.randn(BATCH, CHUNKS * CHUNK, HEADS, HEAD_DIM, device="cuda")
steps = torch.rand(BATCH, HEADS, CHUNKS, CHUNK, device="cuda") / CHUNK
state_gradients = torch.randn(BATCH, CHUNKS, HEADS, HEAD_DIM, STATE, device="cuda")
projection = torch.randn(BATCH, CHUNKS * CHUNK, 1, STATE, device="cuda")
_chunk_state_bwd_db(inputs, steps, -steps.cumsum(-1), state_gradients, B=projection, ngroups=1)
