"""This script runs one scan of mamba-ssm, forward and backward."""

from scenario import differentiate, enter_empty, main, randn, scenario, stretched
from torch.nn.functional import softplus

enter_empty("mamba_ssm")

BATCH, HEADS = 2, 8
(TOKENS,) = stretched(600)


@scenario
def mamba2(dim, dtype):
    from mamba_ssm.ops.triton.ssd_combined import mamba_chunk_scan_combined

    x, dt = randn(BATCH, TOKENS, HEADS, dim, dtype=dtype), softplus(randn(BATCH, TOKENS, HEADS) - 3)
    into, out_of = (randn(BATCH, TOKENS, 1, 128, dtype=dtype) for _ in range(2))
    decay = -randn(HEADS).exp()
    return differentiate(lambda *leaves: mamba_chunk_scan_combined(*leaves, 256), x, dt, decay, into, out_of)


@scenario
def mamba3(state, dtype):
    """The size is the state dimension; heads have 64 channels."""
    return mamba3_scan(state, 64, dtype)


@scenario
def mamba3_wide(state, dtype):
    """The size is the state dimension; heads have 128 channels."""
    return mamba3_scan(state, 128, dtype)


def mamba3_scan(state, dim, dtype):
    from mamba_ssm.ops.triton.mamba3.mamba3_siso_combined import mamba3_siso_combined

    q, k = (randn(BATCH, TOKENS, 1, state, dtype=dtype) for _ in range(2))
    v = randn(BATCH, TOKENS, HEADS, dim, dtype=dtype)
    dt = softplus(randn(BATCH, HEADS, TOKENS) - 3)
    trapezoid = randn(BATCH, HEADS, TOKENS, dtype=dtype).sigmoid()
    biases = [randn(HEADS, state) for _ in range(2)]
    angles = randn(BATCH, TOKENS, HEADS, state // 4)
    return differentiate(mamba3_siso_combined, q, k, v, -dt, dt, trapezoid, *biases, angles, randn(HEADS))


if __name__ == "__main__":
    main()
