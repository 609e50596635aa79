"""Turns the recommended settings into a change of the source that its author can ship."""
