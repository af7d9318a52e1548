"""The checks, with one file for each topic."""
