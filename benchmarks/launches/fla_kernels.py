"""This script runs one operator of fla-core, forward and backward."""

import torch
from scenario import differentiate, main, offsets, randn, scenario, stretched
from torch.nn.functional import logsigmoid, normalize

LENGTHS = stretched(300, 77, 391)
TOKENS, HEADS = sum(LENGTHS), 4


def qkv(dim, dtype):
    return [randn(1, TOKENS, HEADS, dim, dtype=dtype) for _ in range(3)]


def unit_qkv(dim, dtype):
    """Return queries and keys of length one, which keep a delta rule stable, and values."""
    q, k, v = qkv(dim, dtype)
    return normalize(q, dim=-1), normalize(k, dim=-1), v


def decay(*shape):
    return logsigmoid(randn(1, TOKENS, HEADS, *shape)) / 16


def beta(dtype):
    return randn(1, TOKENS, HEADS, dtype=dtype).sigmoid()


def ragged(function, *inputs):
    return differentiate(lambda *leaves: function(*leaves, cu_seqlens=offsets(LENGTHS, torch.int64)), *inputs)


@scenario
def attention(dim, dtype):
    from fla.ops.attn import parallel_attn

    return ragged(parallel_attn, *qkv(dim, dtype))


@scenario
def rebased(dim, dtype):
    from fla.ops.rebased import parallel_rebased

    q, k, v = qkv(dim, dtype)
    # The first token is divided by its score for itself. If that is near zero, its gradient overflows float16.
    return differentiate(parallel_rebased, q, k + q / 2, v)


@scenario
def parallax(dim, dtype):
    from fla.ops.parallax.parallel import parallel_parallax

    q, k, v = qkv(dim, dtype)
    return ragged(parallel_parallax, q, randn(*q.shape, dtype=dtype, scale=0.1), k, v)


@scenario
def mesa_net(dim, dtype):
    from fla.ops.mesa_net import chunk_mesa_net

    return ragged(chunk_mesa_net, *unit_qkv(dim, dtype), decay(), beta(dtype), randn(HEADS, dim).sigmoid() + 0.25)


if __name__ == "__main__":
    main()
