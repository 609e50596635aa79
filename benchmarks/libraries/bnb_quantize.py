"""The Triton backend of bitsandbytes: bnb_quantize.py [--native]

With --native it also calls the package's CUDA library.
"""

import sys

import torch
from bitsandbytes import functional
from bitsandbytes.backends.triton import ops

weight = torch.randn(4096, 4096, device="cuda", dtype=torch.float16)
packed, scales = ops.quantize_4bit(weight, 64, "nf4", torch.uint8)
ops.dequantize_4bit(packed, scales, 64, "nf4", weight.shape, weight.dtype)
code = functional.create_dynamic_map().cuda()
packed, scales = ops.quantize_blockwise(weight, code, 256)
ops.dequantize_blockwise(packed, scales, code, 256, weight.dtype)
if "--native" in sys.argv:
    functional.quantize_4bit(weight)
