"""Findings out: to the log, to JSON Lines, and as an incident's page."""
