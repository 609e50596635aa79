"""Holds the plumbing: processes, workers, locks, digests, monkeypatches, the debug log and the start-up hook."""
