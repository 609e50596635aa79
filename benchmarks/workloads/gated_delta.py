"""The gated delta rule from fla-core, forward and backward: gated_delta.py HEAD_DIM"""

import sys

import torch
from fla.ops.gated_delta_rule import chunk_gated_delta_rule

tokens = (1, 1024, 4)
options = {"device": "cuda", "dtype": torch.bfloat16, "requires_grad": True}
queries, keys, values = (torch.randn(*tokens, int(sys.argv[1]), **options) for _ in range(3))
gates = torch.nn.functional.logsigmoid(torch.randn(tokens, device="cuda")).requires_grad_()
result, _ = chunk_gated_delta_rule(
    queries,
    keys,
    values,
    g=gates,
    beta=torch.rand(tokens, **options),
    output_final_state=True,
    use_qk_l2norm_in_kernel=True,
)
result.sum().backward()
