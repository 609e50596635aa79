"""Holds the start-up hook. This folder goes on the PYTHONPATH of a checked program, so nothing else belongs here."""
