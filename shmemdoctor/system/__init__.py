"""Holds the plumbing: processes, workers, locks, journals, digests, monkeypatches, the log and the start-up hook."""
