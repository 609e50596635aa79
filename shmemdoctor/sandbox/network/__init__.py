"""Lets the program download and talk to itself, and nothing more."""
