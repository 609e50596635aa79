"""Measures the kernels of NVIDIA's CuTe DSL. It searches for no settings."""
