"""The HTML page of a check."""
