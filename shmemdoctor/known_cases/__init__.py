"""Loads the registry of known failures, and judges a run of a case against its manifest."""
