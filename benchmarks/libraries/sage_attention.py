"""SageAttention's 8-bit attention: plain, causal, and over sequences of several lengths."""

import torch
from sageattention import sageattn, sageattn_varlen

q, k, v = (torch.randn(1, 8, 1024, 128, device="cuda", dtype=torch.float16) for _ in range(3))
for causal in (False, True):
    sageattn(q, k, v, is_causal=causal)

starts = torch.tensor([0, 256, 1024], device="cuda", dtype=torch.int32)
packed = [one[0].transpose(0, 1).contiguous() for one in (q, k, v)]
sageattn_varlen(*packed, starts, starts, 768, 768)
