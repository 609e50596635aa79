"""An fp32 A·Bᵀ in ninetoothed, which chooses the block sizes and the stages itself."""

import json
import os
import random
import tempfile
from pathlib import Path

import torch

# The library keeps its settings under $HOME. Without this one it times the machine to cap its tiles.
home = tempfile.TemporaryDirectory()
os.environ["HOME"] = home.name
Path(home.name, ".ninetoothed").mkdir()
Path(home.name, ".ninetoothed/code_generator_cache.json").write_text(json.dumps({"log2_max_num_elements": 15}))

import ninetoothed  # noqa: E402
import ninetoothed.language as ntl  # noqa: E402

ROWS, COLUMNS, INNER = (ninetoothed.block_size() for _ in range(3))


def arrangement(left, right, product):
    product_tiles = product.tile((ROWS, COLUMNS))
    left_tiles = left.tile((ROWS, INNER)).tile((1, -1)).expand((-1, product_tiles.shape[1]))
    right_tiles = right.permute((1, 0)).tile((INNER, COLUMNS)).tile((-1, 1)).expand((product_tiles.shape[0], -1))
    left_tiles.dtype, right_tiles.dtype = left_tiles.dtype.squeeze(0), right_tiles.dtype.squeeze(1)
    return left_tiles, right_tiles, product_tiles


def application(left, right, product):
    total = ntl.zeros(product.shape, dtype=ntl.float32)
    for step in range(left.shape[0]):
        total += ntl.dot(left[step], right[step])
    product = total


random.seed(3)  # it samples its two configs
gemm = ninetoothed.make(arrangement, application, [ninetoothed.Tensor(2) for _ in range(3)], max_num_configs=2)
gemm(torch.randn(10, 128, device="cuda"), torch.randn(1024, 128, device="cuda"), torch.empty(10, 1024, device="cuda"))
