"""Layer-norm backward with no weight: a constant stands for it, and is transposed on its way into a row product."""

import torch
import triton
import triton.language as tl


@triton.jit
def row_dot(x, y):
    return tl.sum(tl.sum(tl.trans(x[:, None]) * y[None, :], 1), 0)


@triton.jit
def layer_norm_backward(x_ptr, dy_ptr, dx_ptr, columns, BLOCK: tl.constexpr):
    inside = tl.arange(0, BLOCK) < columns
    at = tl.program_id(0) * columns + tl.arange(0, BLOCK)
    x, dy = tl.load(x_ptr + at, mask=inside, other=0.0), tl.load(dy_ptr + at, mask=inside, other=0.0)
    weight = tl.full((BLOCK,), 1.0, tl.float32)
    centred = tl.where(inside, x - tl.sum(x, 0) / columns, 0.0)
    inverse_deviation = 1 / tl.sqrt(tl.sum(centred * centred, 0) / columns + 1e-5)
    normed = centred * inverse_deviation
    correction = (normed * row_dot(weight, dy * normed) + row_dot(weight, dy)) / columns
    tl.store(dx_ptr + at, (weight * dy - correction) * inverse_deviation, mask=inside)


x, dy = torch.randn(2, 3, 10, device="cuda")
layer_norm_backward[(3,)](x, dy, torch.empty_like(x), 10, BLOCK=16)
