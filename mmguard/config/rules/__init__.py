"""Rules that need nothing but a config."""
