"""These need only torch, and run on every stack."""
