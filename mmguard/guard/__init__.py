"""One iteration's life: what to check when, what to undo, and when to give up."""
