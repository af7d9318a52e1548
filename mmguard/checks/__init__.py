"""Plain values in, findings out. Nothing here knows a host or changes anything."""
