"""Follows the functions that make kernels, so that they can be called again with other arguments."""
