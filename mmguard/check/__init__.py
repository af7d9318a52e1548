"""``mmguard check``: find the mistakes in a config, its data and its weights, before training."""
