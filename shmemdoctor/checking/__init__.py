"""Starts probes and turns what they report into runs."""
