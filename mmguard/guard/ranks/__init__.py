"""Several ranks: they skip together, and when one ends, all end with its cause."""
