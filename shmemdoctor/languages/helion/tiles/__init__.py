"""Finds the block sizes on which a kernel's result may depend."""
