"""Estimates how fast a setting is, and finds the fastest that fits."""
