"""ring-attention-pytorch's flash attention, forward and backward, in fp16 with heads of 64."""

import importlib.metadata
import importlib.util
import sys

import torch
import triton

# The library exits unless a nightly Triton answers, and its __init__ needs packages that its kernels do not.
installed = importlib.metadata.version
importlib.metadata.version = lambda name: triton.__version__ if name == "triton-nightly" else installed(name)
sys.modules["ring_attention_pytorch"] = importlib.util.module_from_spec(
    importlib.util.find_spec("ring_attention_pytorch")
)
from ring_attention_pytorch.triton_flash_attn import flash_attn_backward, flash_attn_forward  # noqa: E402

q, k, v, upstream = (torch.randn(1, 256, 2, 64, device="cuda", dtype=torch.float16) for _ in range(4))
out, _, lse = flash_attn_forward(q, k, v, causal=True, return_normalized_output=True, load_accumulated=False)
flash_attn_backward(upstream, q, k, v, out, lse, *map(torch.empty_like, (q, k, v)), causal=True, softmax_scale=0.125)
