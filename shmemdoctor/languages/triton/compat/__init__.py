"""Holds the shims over Triton's private parts. Each shim probes for the feature that it needs."""
