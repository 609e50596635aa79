"""One decoding step of multi-head latent attention in fp16, with DeepSeek's sizes.

All heads share one cached vector a token: 512 latent values, which serve as key and as value, and 64 for the rotary
part of the key. The kernel multiplies whole vectors, so even its least tiles hold 16 heads and 16 tokens of them.
"""

import torch
import triton
import triton.language as tl

HEADS, LATENT, ROTARY = 16, 512, 64
LENGTHS, CAPACITY = (40, 75), 80
SCALE = 192**-0.5


@triton.jit
def latent_decode(
    q_ptr,  # [requests, HEADS, LATENT + ROTARY]
    cache_ptr,  # [requests, capacity, LATENT + ROTARY]
    length_ptr,
    out_ptr,  # [requests, HEADS, LATENT]
    capacity,
    scale,
    HEADS: tl.constexpr,
    LATENT: tl.constexpr,
    ROTARY: tl.constexpr,
    BLOCK_N: tl.constexpr,
):
    """Each program takes all heads of one request through its cached tokens, with a running softmax."""
    request = tl.program_id(0)
    length = tl.load(length_ptr + request)
    heads = request * HEADS + tl.arange(0, HEADS)[:, None]
    latent = tl.arange(0, LATENT)[None, :]
    rotary = LATENT + tl.arange(0, ROTARY)[None, :]
    q_latent = tl.load(q_ptr + heads * (LATENT + ROTARY) + latent)
    q_rotary = tl.load(q_ptr + heads * (LATENT + ROTARY) + rotary)

    peak = tl.full((HEADS,), float("-inf"), dtype=tl.float32)
    total = tl.zeros((HEADS,), dtype=tl.float32)
    out = tl.zeros((HEADS, LATENT), dtype=tl.float32)
    for start in range(0, length, BLOCK_N):
        tokens = start + tl.arange(0, BLOCK_N)
        is_cached = tokens < length
        rows = cache_ptr + (request * capacity + tokens[:, None]) * (LATENT + ROTARY)
        c_latent = tl.load(rows + latent, mask=is_cached[:, None], other=0.0)
        c_rotary = tl.load(rows + rotary, mask=is_cached[:, None], other=0.0)
        scores = tl.dot(q_latent, tl.trans(c_latent)) + tl.dot(q_rotary, tl.trans(c_rotary))
        scores = tl.where(is_cached[None, :], scores * scale, float("-inf"))

        new_peak = tl.maximum(peak, tl.max(scores, axis=1))
        rescale = tl.exp(peak - new_peak)
        p = tl.exp(scores - new_peak[:, None])
        total = total * rescale + tl.sum(p, axis=1)
        out = tl.dot(p.to(c_latent.dtype), c_latent, out * rescale[:, None])
        peak = new_peak

    tl.store(out_ptr + heads * LATENT + latent, out / total[:, None])


def make_inputs(device: str) -> tuple[torch.Tensor, torch.Tensor]:
    """The queries, and the cache."""
    generator = torch.Generator().manual_seed(0)
    q = torch.randn(len(LENGTHS), HEADS, LATENT + ROTARY, generator=generator)
    cache = torch.randn(len(LENGTHS), CAPACITY, LATENT + ROTARY, generator=generator)
    return q.half().to(device), cache.half().to(device)


def run(device: str = "cuda") -> tuple[torch.Tensor, ...]:
    q, cache = make_inputs(device)
    lengths = torch.tensor(LENGTHS, dtype=torch.int32, device=device)
    out = torch.empty(len(LENGTHS), HEADS, LATENT, dtype=q.dtype, device=device)
    sizes = {"HEADS": HEADS, "LATENT": LATENT, "ROTARY": ROTARY}
    latent_decode[(len(LENGTHS),)](
        q, cache, lengths, out, CAPACITY, SCALE, **sizes, BLOCK_N=16, num_warps=8, num_stages=2
    )
    return (out,)


def reference(device: str = "cuda") -> tuple[torch.Tensor, ...]:
    outputs = []
    for q, cache, length in zip(*make_inputs(device), LENGTHS, strict=True):
        cached = cache[:length].float()
        outputs.append(torch.softmax(q.float() @ cached.T * SCALE, dim=-1) @ cached[:, :LATENT])
    return (torch.stack(outputs).half(),)


if __name__ == "__main__":
    run()
