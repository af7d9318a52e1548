"""Why it happened: the operation checker, and trials with a failed batch. Needs only torch."""
