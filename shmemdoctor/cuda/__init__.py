"""Judges CUDA C++ kernels and prebuilt binaries. A case's script describes its launch with `Kernel`."""

from shmemdoctor.cuda.kernel import Kernel

__all__ = ["Kernel"]
