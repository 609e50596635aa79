"""Follows the values that the virtual GPU has made up, and decides whether the program depends on one."""
