"""Pure reasoning about footprints: verdicts, the setting search and occupancy. No compiler is needed."""
