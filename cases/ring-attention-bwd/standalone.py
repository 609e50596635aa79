"""One step of ring attention in fp16, forward and backward: local queries against one shard of keys and values.

Both kernels use fixed 128×128 tiles and a single stage, so there is no autotuner to fall back on and no pipeline
to shorten. The shared memory holds the operands of the matrix products.
"""

import torch
import triton
import triton.language as tl

HEADS, LENGTH, HEAD_DIM = 2, 144, 64
SCALE = HEAD_DIM**-0.5


@triton.jit
def attention_forward(
    q_ptr,  # [heads, length, HEAD_DIM], as are k, v and out
    k_ptr,
    v_ptr,
    out_ptr,
    lse_ptr,  # [heads, length]: the log of each row's softmax denominator
    length,
    scale,
    HEAD_DIM: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
):
    """Each program takes a tile of queries through all the keys, with a running softmax."""
    first = tl.program_id(1) * length
    dims = tl.arange(0, HEAD_DIM)[None, :]
    rows = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)
    row_ok = rows < length
    row_offsets = (first + rows[:, None]) * HEAD_DIM + dims
    q = tl.load(q_ptr + row_offsets, mask=row_ok[:, None], other=0.0)

    peak = tl.full((BLOCK_M,), float("-inf"), dtype=tl.float32)
    total = tl.zeros((BLOCK_M,), dtype=tl.float32)
    out = tl.zeros((BLOCK_M, HEAD_DIM), dtype=tl.float32)
    for start in range(0, length, BLOCK_N):
        cols = start + tl.arange(0, BLOCK_N)
        col_ok = cols < length
        col_offsets = (first + cols[:, None]) * HEAD_DIM + dims
        k = tl.load(k_ptr + col_offsets, mask=col_ok[:, None], other=0.0)
        scores = tl.where(col_ok[None, :], tl.dot(q, tl.trans(k)) * scale, float("-inf"))

        new_peak = tl.maximum(peak, tl.max(scores, axis=1))
        rescale = tl.exp(peak - new_peak)
        p = tl.exp(scores - new_peak[:, None])
        total = total * rescale + tl.sum(p, axis=1)
        peak = new_peak

        v = tl.load(v_ptr + col_offsets, mask=col_ok[:, None], other=0.0)
        out = tl.dot(p.to(v.dtype), v, out * rescale[:, None])

    tl.store(out_ptr + row_offsets, out / total[:, None], mask=row_ok[:, None])
    tl.store(lse_ptr + first + rows, peak + tl.log(total), mask=row_ok)


@triton.jit
def attention_backward(
    q_ptr,  # [heads, length, HEAD_DIM], as are k, v and the four gradients
    k_ptr,
    v_ptr,
    dout_ptr,
    lse_ptr,  # [heads, length]
    delta_ptr,  # [heads, length]: each row's sum of out * dout
    dq_ptr,  # fp32 and zeroed, because every program of a head adds to it
    dk_ptr,
    dv_ptr,
    length,
    scale,
    HEAD_DIM: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
):
    """Each program takes a tile of keys and values through all the queries, and recomputes the softmax."""
    first = tl.program_id(1) * length
    dims = tl.arange(0, HEAD_DIM)[None, :]
    cols = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)
    col_ok = cols < length
    col_offsets = (first + cols[:, None]) * HEAD_DIM + dims
    k = tl.load(k_ptr + col_offsets, mask=col_ok[:, None], other=0.0)
    v = tl.load(v_ptr + col_offsets, mask=col_ok[:, None], other=0.0)

    dk = tl.zeros((BLOCK_N, HEAD_DIM), dtype=tl.float32)
    dv = tl.zeros((BLOCK_N, HEAD_DIM), dtype=tl.float32)
    for start in range(0, length, BLOCK_M):
        rows = start + tl.arange(0, BLOCK_M)
        row_ok = rows < length
        row_offsets = (first + rows[:, None]) * HEAD_DIM + dims
        q = tl.load(q_ptr + row_offsets, mask=row_ok[:, None], other=0.0)
        dout = tl.load(dout_ptr + row_offsets, mask=row_ok[:, None], other=0.0)
        lse = tl.load(lse_ptr + first + rows, mask=row_ok, other=0.0)
        delta = tl.load(delta_ptr + first + rows, mask=row_ok, other=0.0)

        scores = tl.where(col_ok[None, :], tl.dot(q, tl.trans(k)) * scale, float("-inf"))
        p = tl.exp(scores - lse[:, None])
        dv = tl.dot(tl.trans(p.to(v.dtype)), dout, dv)
        dscores = (p * (tl.dot(dout, tl.trans(v)) - delta[:, None]) * scale).to(q.dtype)
        dk = tl.dot(tl.trans(dscores), q, dk)
        tl.atomic_add(dq_ptr + row_offsets, tl.dot(dscores, k), mask=row_ok[:, None], sem="relaxed")

    tl.store(dk_ptr + col_offsets, dk, mask=col_ok[:, None])
    tl.store(dv_ptr + col_offsets, dv, mask=col_ok[:, None])


def make_inputs(device: str) -> tuple[torch.Tensor, ...]:
    """Queries, keys, values and the gradient of the output."""
    generator = torch.Generator().manual_seed(0)
    return tuple(torch.randn(HEADS, LENGTH, HEAD_DIM, generator=generator).half().to(device) for _ in range(4))


def run(device: str = "cuda") -> tuple[torch.Tensor, ...]:
    q, k, v, dout = make_inputs(device)

    out = torch.zeros_like(q)
    lse = torch.zeros(HEADS, LENGTH, device=device)
    attention_forward[lambda meta: (triton.cdiv(LENGTH, meta["BLOCK_M"]), HEADS)](
        q, k, v, out, lse, LENGTH, SCALE, HEAD_DIM=HEAD_DIM, BLOCK_M=128, BLOCK_N=128, num_warps=8, num_stages=1
    )

    delta = (out.float() * dout.float()).sum(-1)
    dq, dk, dv = torch.zeros_like(q, dtype=torch.float32), torch.empty_like(k), torch.empty_like(v)
    tensors = (q, k, v, dout, lse, delta, dq, dk, dv)
    attention_backward[lambda meta: (triton.cdiv(LENGTH, meta["BLOCK_N"]), HEADS)](
        *tensors, LENGTH, SCALE, HEAD_DIM=HEAD_DIM, BLOCK_M=128, BLOCK_N=128, num_warps=8, num_stages=1
    )
    return out, dq.half(), dk, dv


def reference(device: str = "cuda") -> tuple[torch.Tensor, ...]:
    q, k, v, dout = (tensor.float() for tensor in make_inputs(device))
    inputs = [tensor.requires_grad_() for tensor in (q, k, v)]
    out = torch.softmax(q @ k.mT * SCALE, dim=-1) @ v
    return tuple(tensor.detach().half() for tensor in (out, *torch.autograd.grad(out, inputs, dout)))


if __name__ == "__main__":
    run()
