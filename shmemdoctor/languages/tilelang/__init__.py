"""Measures TileLang's kernels with its own lowering. Nothing here imports it before the program has."""
