"""Holds what a project asks of its kernels: its settings, its baseline, and the ruling on each launch."""
