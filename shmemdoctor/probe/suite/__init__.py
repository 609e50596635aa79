"""Runs a pytest suite on the virtual GPU."""
