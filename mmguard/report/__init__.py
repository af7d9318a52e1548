"""Findings out: to the log and to JSON Lines."""
