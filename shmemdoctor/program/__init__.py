"""Runs the user's program in one process of the probe, and records the launches that it makes."""
