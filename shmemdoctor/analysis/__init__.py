"""Reasons about footprints with no compiler: verdicts, the search for a setting, and occupancy."""
