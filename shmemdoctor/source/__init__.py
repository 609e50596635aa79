"""Reads the user's Python code and its stack, without running anything."""
