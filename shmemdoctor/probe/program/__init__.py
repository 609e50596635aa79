"""Runs the user's program, and records the launches that it makes."""
