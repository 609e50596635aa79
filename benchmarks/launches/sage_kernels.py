"""This script runs SageAttention's 8-bit attention."""

from sageattention import sageattn, sageattn_varlen
from scenario import main, offsets, randn, scenario, stretched

LENGTHS, HEADS = stretched(300, 77, 391), 8


def qkv(dim, dtype):
    return [randn(1, sum(LENGTHS), HEADS, dim, dtype=dtype) for _ in range(3)]


@scenario
def attention(dim, dtype):
    return [sageattn(*qkv(dim, dtype), tensor_layout="NHD")]


@scenario
def causal(dim, dtype):
    return [sageattn(*qkv(dim, dtype), tensor_layout="NHD", is_causal=True)]


@scenario
def packed(dim, dtype):
    q, k, v = (tensor[0] for tensor in qkv(dim, dtype))
    return [sageattn_varlen(q, k, v, offsets(LENGTHS), offsets(LENGTHS), max(LENGTHS), max(LENGTHS))]


if __name__ == "__main__":
    main()
