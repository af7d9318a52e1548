"""The core: one training step as a transaction, and the run that it belongs to."""
