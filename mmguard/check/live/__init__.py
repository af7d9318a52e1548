"""The checks that the hook runs. They only read settings, files and what the run itself shows."""
