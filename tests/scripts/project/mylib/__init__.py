"""A small kernel library, whose backward pass has its own tile."""

import torch

from mylib.kernels import matmul, tiles


class Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx, a, b):
        ctx.save_for_backward(b)
        out = torch.empty_like(a)
        matmul[tiles](a, b, out, *[len(a)] * 3, BM=32, BN=32, BK=32)
        return out

    @staticmethod
    def backward(ctx, grad):
        grad, b = grad.contiguous(), ctx.saved_tensors[0].T.contiguous()
        out = torch.empty_like(grad)
        matmul[tiles](grad, b, out, *[len(b)] * 3, BM=64, BN=64, BK=64, num_stages=5)
        return out, None


def pair(size=64):
    a, b = torch.randn(2, size, size, dtype=torch.float16, device="cuda")
    return a.clone().requires_grad_(), b
