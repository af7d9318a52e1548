"""Why it happened. This needs only torch, and ``logs`` not even that."""
