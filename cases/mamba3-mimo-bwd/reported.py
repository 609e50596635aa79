"""The second backward kernel of Mamba-3's MIMO scan, with the sizes and the 128 threads of the report."""

import importlib.util
import sys

import torch

# The package's __init__ needs its CUDA extension, which the TileLang kernels do not.
sys.modules["mamba_ssm"] = importlib.util.module_from_spec(importlib.util.find_spec("mamba_ssm"))
from mamba_ssm.ops.tilelang.mamba3.mamba3_mimo_bwd import mamba_mimo_bwd_bwd  # noqa: E402

SIZES = {"B": 2, "S": 256, "H": 8, "G": 1, "N": 64, "P": 64, "R": 4}

kernel = mamba_mimo_bwd_bwd(
    **SIZES, hasZ=False, hasD=True, reduceO=False, chunk_size=16, dtype="bfloat16", threads=128, num_stages=0
)
kernel(*(torch.zeros(one.shape, dtype=one.torch_dtype(), device="cuda") for one in kernel.params))
