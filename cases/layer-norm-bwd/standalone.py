"""A persistent layer-norm backward over 8192 fp32 columns.

A few programs share all the rows, and each prefetches its next rows of x and dy into shared memory. How far ahead
is set by a constexpr given to `tl.range`, so the launch's own `num_stages` changes nothing.
"""

import torch
import triton
import triton.language as tl

ROWS, COLUMNS, PROGRAMS = 32, 8192, 4
EPSILON = 1e-5


@triton.jit
def layer_norm_backward(
    x_ptr,  # [rows, columns], as are dy and dx
    dy_ptr,
    weight_ptr,  # [columns]
    mean_ptr,  # [rows], saved by the forward pass, as is rstd
    rstd_ptr,
    dx_ptr,
    dweight_ptr,  # [programs, columns]: one partial sum per program, as is dbias
    dbias_ptr,
    rows,
    columns,
    BLOCK_SIZE: tl.constexpr,  # Not a tile: it must cover a whole row.
    PIPELINE_DEPTH: tl.constexpr,
):
    program = tl.program_id(0)
    cols = tl.arange(0, BLOCK_SIZE)
    col_ok = cols < columns
    weight = tl.load(weight_ptr + cols, mask=col_ok, other=0.0)

    dweight = tl.zeros((BLOCK_SIZE,), dtype=tl.float32)
    dbias = tl.zeros((BLOCK_SIZE,), dtype=tl.float32)
    for row in tl.range(program, rows, tl.num_programs(0), num_stages=PIPELINE_DEPTH):
        x = tl.load(x_ptr + row * columns + cols, mask=col_ok, other=0.0)
        dy = tl.load(dy_ptr + row * columns + cols, mask=col_ok, other=0.0)
        rstd = tl.load(rstd_ptr + row)
        normed = (x - tl.load(mean_ptr + row)) * rstd

        dnormed = dy * weight
        slope = tl.sum(dnormed * normed) / columns
        shift = tl.sum(dnormed) / columns
        tl.store(dx_ptr + row * columns + cols, (dnormed - slope * normed - shift) * rstd, mask=col_ok)
        dweight += dy * normed
        dbias += dy

    tl.store(dweight_ptr + program * columns + cols, dweight, mask=col_ok)
    tl.store(dbias_ptr + program * columns + cols, dbias, mask=col_ok)


def make_inputs(device: str) -> tuple[torch.Tensor, ...]:
    generator = torch.Generator().manual_seed(0)
    x = 1 + 2 * torch.randn(ROWS, COLUMNS, generator=generator)
    dy = torch.randn(ROWS, COLUMNS, generator=generator)
    weight = 0.5 + torch.rand(COLUMNS, generator=generator)
    return x.to(device), dy.to(device), weight.to(device)


def run(device: str = "cuda") -> tuple[torch.Tensor, ...]:
    x, dy, weight = make_inputs(device)
    mean = x.mean(-1)
    rstd = torch.rsqrt(x.var(-1, correction=0) + EPSILON)

    dx = torch.empty_like(x)
    dweight = torch.empty(PROGRAMS, COLUMNS, device=device)
    dbias = torch.empty(PROGRAMS, COLUMNS, device=device)
    tensors = (x, dy, weight, mean, rstd, dx, dweight, dbias)
    # The grid of a persistent kernel depends on no tile: any number of programs covers all the rows.
    layer_norm_backward[lambda meta: (PROGRAMS,)](
        *tensors, ROWS, COLUMNS, BLOCK_SIZE=triton.next_power_of_2(COLUMNS), PIPELINE_DEPTH=3, num_warps=16
    )
    return dx, dweight.sum(0), dbias.sum(0)


def reference(device: str = "cuda") -> tuple[torch.Tensor, ...]:
    x, dy, weight = make_inputs(device)
    bias = torch.zeros_like(weight)
    inputs = [tensor.requires_grad_() for tensor in (x, weight, bias)]
    y = torch.nn.functional.layer_norm(x, (COLUMNS,), weight, bias, EPSILON)
    return torch.autograd.grad(y, inputs, dy)


if __name__ == "__main__":
    run()
