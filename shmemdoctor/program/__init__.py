"""Runs the user's program in one process of the probe, and records its launches. `probe/__init__.py` has the map."""
