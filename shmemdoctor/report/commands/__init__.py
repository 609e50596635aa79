"""Holds the output of the commands that make no report: `env`, `explain` and the listings."""
