"""Holds shims over Triton's compiler: stopping it early, and reading what it has made."""
