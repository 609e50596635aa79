"""The kernels that `torch.compile` generates."""
