"""What can be known before the first iteration: from the config, the files and the weights."""
