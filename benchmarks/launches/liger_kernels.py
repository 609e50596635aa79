"""This script runs one operator of Liger Kernel, forward and backward."""

import torch
from scenario import differentiate, enter_empty, main, randn, scenario, stretched

enter_empty("liger_kernel.ops")

(TOKENS,) = stretched(600)


@scenario
def hyper_connections(hidden, dtype):
    """The size is the hidden size of each of the four residual streams."""
    from liger_kernel.ops.mhc import LigerMHCCoeffsFunction

    def coefficients(*inputs):
        parts = LigerMHCCoeffsFunction.apply(*inputs, True, 20, 1e-6, 0.0, 1e-6, 2.0)
        return torch.cat([part.flatten(1) for part in parts], dim=1)

    x, phi = randn(TOKENS, 4, hidden, dtype=dtype), randn(4 * hidden, 24, dtype=dtype, scale=0.02)
    return differentiate(coefficients, x, phi, randn(24), *(torch.ones((), device="cuda") for _ in range(3)))


@scenario
def neighborhood_attention(dim, dtype):
    from liger_kernel.ops.fused_neighborhood_attention import LigerFusedNeighborhoodAttentionFunction

    return differentiate(
        LigerFusedNeighborhoodAttentionFunction.apply, *(randn(1, 4, TOKENS, dim, dtype=dtype) for _ in range(3))
    )


def mlp_inputs(hidden, dtype):
    gate, up = (randn(2816, hidden, dtype=dtype, scale=0.02) for _ in range(2))
    down = randn(hidden, 2816, dtype=dtype, scale=0.02)
    return randn(1, TOKENS, hidden, dtype=dtype), gate, up, down


@scenario
def mlp(hidden, dtype):
    """The size is the hidden size, and the inner size is 2816."""
    from liger_kernel.ops.mlp import LigerMLPFunction

    return differentiate(LigerMLPFunction.apply, *mlp_inputs(hidden, dtype))


@scenario
def mlp_inference(hidden, dtype):
    """The size is the hidden size. Without gradients, Liger takes another kernel."""
    from liger_kernel.ops.mlp import LigerMLPFunction

    with torch.no_grad():
        return [LigerMLPFunction.apply(*mlp_inputs(hidden, dtype))]


if __name__ == "__main__":
    main()
