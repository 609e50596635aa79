"""Gives the program a throw-away layer over the real files."""
