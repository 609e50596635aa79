"""Captures the kernels that `torch.compile` generates."""
