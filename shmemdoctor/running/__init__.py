"""Holds what runs inside the user's own process."""
