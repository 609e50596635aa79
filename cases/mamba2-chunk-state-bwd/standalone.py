"""The gradient of Mamba-2's chunk states with respect to B, in fp32 with a head dimension of 256.

Within a chunk, each head folds its inputs into one state:

    state[h, p, n] = sum over t of  x[t, h, p] * dt[h, t] * exp(decay[h, last] - decay[h, t]) * B[t, n]

All heads share B, so its gradient is a sum of one matrix product per head. Triton pipelines that loop, and each
stage holds both operands at the full width of a head.
"""

import torch
import triton
import triton.language as tl

CHUNKS, CHUNK_SIZE, HEADS, HEAD_DIM, STATE_DIM = 2, 64, 4, 256, 128


@triton.autotune(
    configs=[
        triton.Config({"BLOCK_SIZE_M": 32, "BLOCK_SIZE_N": 128}, num_warps=8, num_stages=3),
        triton.Config({"BLOCK_SIZE_M": 64, "BLOCK_SIZE_N": 64}, num_warps=8, num_stages=3),
        triton.Config({"BLOCK_SIZE_M": 32, "BLOCK_SIZE_N": 64}, num_warps=8, num_stages=3),
        triton.Config({"BLOCK_SIZE_M": 32, "BLOCK_SIZE_N": 32}, num_warps=8, num_stages=3),
    ],
    key=["chunk_size", "head_dim", "state_dim"],
)
@triton.jit
def chunk_state_bwd_db(
    x_ptr,  # [chunks, chunk_size, heads, head_dim]
    dt_ptr,  # [chunks, heads, chunk_size]
    decay_ptr,  # [chunks, heads, chunk_size]
    dstate_ptr,  # [chunks, heads, head_dim, state_dim]
    db_ptr,  # [chunks, chunk_size, state_dim]
    chunk_size,
    heads,
    head_dim,
    state_dim,
    BLOCK_SIZE_M: tl.constexpr,
    BLOCK_SIZE_N: tl.constexpr,
    BLOCK_SIZE_K: tl.constexpr,  # Not a tile: nothing loops over it, so it must cover the head dimension.
):
    steps = tl.program_id(0) * BLOCK_SIZE_M + tl.arange(0, BLOCK_SIZE_M)
    states = tl.program_id(1) * BLOCK_SIZE_N + tl.arange(0, BLOCK_SIZE_N)
    chunk = tl.program_id(2)
    dims = tl.arange(0, BLOCK_SIZE_K)
    step_ok, state_ok, dim_ok = steps < chunk_size, states < state_dim, dims < head_dim

    rows = chunk * chunk_size + steps
    x_ptrs = x_ptr + rows[:, None] * heads * head_dim + dims[None, :]
    dstate_ptrs = dstate_ptr + (chunk * heads * head_dim + dims[:, None]) * state_dim + states[None, :]

    db = tl.zeros((BLOCK_SIZE_M, BLOCK_SIZE_N), dtype=tl.float32)
    for head in range(heads):
        x = tl.load(x_ptrs + head * head_dim, mask=step_ok[:, None] & dim_ok[None, :], other=0.0)
        dstate = tl.load(dstate_ptrs + head * head_dim * state_dim, mask=dim_ok[:, None] & state_ok[None, :], other=0.0)
        start = (chunk * heads + head) * chunk_size
        dt = tl.load(dt_ptr + start + steps, mask=step_ok, other=0.0)
        decay = tl.load(decay_ptr + start + steps, mask=step_ok, other=0.0)
        last_decay = tl.load(decay_ptr + start + chunk_size - 1)
        db += tl.dot(x, dstate) * (dt * tl.exp(last_decay - decay))[:, None]

    tl.store(db_ptr + rows[:, None] * state_dim + states[None, :], db, mask=step_ok[:, None] & state_ok[None, :])


def make_inputs(device: str) -> tuple[torch.Tensor, ...]:
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(CHUNKS, CHUNK_SIZE, HEADS, HEAD_DIM, generator=generator)
    dt = 0.05 * torch.rand(CHUNKS, HEADS, CHUNK_SIZE, generator=generator)
    rate = -torch.rand(HEADS, 1, generator=generator)
    decay = (rate * dt).cumsum(-1)
    dstate = torch.randn(CHUNKS, HEADS, HEAD_DIM, STATE_DIM, generator=generator)
    return tuple(tensor.to(device) for tensor in (x, dt, decay, dstate))


def run(device: str = "cuda") -> tuple[torch.Tensor, ...]:
    x, dt, decay, dstate = make_inputs(device)
    db = torch.empty(CHUNKS, CHUNK_SIZE, STATE_DIM, device=device)
    chunk_state_bwd_db[
        lambda meta: (
            triton.cdiv(CHUNK_SIZE, meta["BLOCK_SIZE_M"]),
            triton.cdiv(STATE_DIM, meta["BLOCK_SIZE_N"]),
            CHUNKS,
        )
    ](x, dt, decay, dstate, db, CHUNK_SIZE, HEADS, HEAD_DIM, STATE_DIM, BLOCK_SIZE_K=triton.next_power_of_2(HEAD_DIM))
    return (db,)


def reference(device: str = "cuda") -> tuple[torch.Tensor, ...]:
    x, dt, decay, dstate = make_inputs(device)
    weight = dt * torch.exp(decay[..., -1:] - decay)
    return (torch.einsum("cthp,cht,chpn->ctn", x, weight, dstate),)


if __name__ == "__main__":
    run()
