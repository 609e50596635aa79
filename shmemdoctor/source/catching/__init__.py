"""Reads what the running code would do with an error."""
