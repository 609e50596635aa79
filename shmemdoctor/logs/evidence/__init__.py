"""Answers one question each about an error, from what the log has around it."""
