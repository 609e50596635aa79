"""Holds the formats that users store, and the one way in which files are read and written."""
