"""Multi-GPU runs: the ranks skip together, and when one fails, all end with its cause."""
