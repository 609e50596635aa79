"""Runs a script on a local GPU, as itself or as an older one. No fork of that process ever touches CUDA."""
