"""Reads pasted errors. Nothing here imports torch or triton."""
