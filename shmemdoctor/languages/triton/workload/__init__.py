"""Reads from a kernel's IR how much work a launch does."""
