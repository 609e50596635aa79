"""Examines one launch: measures its configs, searches for a setting that fits, and tests that setting."""
