"""Holds shims over Triton's launcher: JIT functions, autotuners, heuristics and the driver."""
