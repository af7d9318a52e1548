"""Noticing a collapse, and going back to a snapshot at a lower learning rate."""
