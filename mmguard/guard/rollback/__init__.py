"""Going back to a healthy state, and on at a lower learning rate."""
