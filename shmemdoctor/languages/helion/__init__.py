"""Follows the kernels of Helion, which generates Triton from a function and a `helion.Config`."""
