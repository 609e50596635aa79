"""GemLite's 4-bit linear layer, at batch sizes that select different kernels."""

import torch
from gemlite.helper import A16W4_HQQ_INT

features, group = 4096, 128
weights = torch.randint(16, (features, features), device="cuda", dtype=torch.uint8)
scales = torch.rand(features * features // group, 1, device="cuda", dtype=torch.float16)
layer = A16W4_HQQ_INT().from_weights(weights, scales, torch.full_like(scales, 8))
for batch in (1, 16, 512):
    layer(torch.randn(batch, features, device="cuda", dtype=torch.float16))
