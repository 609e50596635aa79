"""The registry of known failures: loading a case, and judging a run of it against its manifest."""
