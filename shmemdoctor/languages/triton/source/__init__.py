"""Reads a kernel's source, and that of all the functions that it calls."""
