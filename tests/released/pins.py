"""Fixes and baselines hold for one Triton. Where another is installed, `--triton` downloads this one."""

SAME_TRITON = ("--triton", "3.8.0")
