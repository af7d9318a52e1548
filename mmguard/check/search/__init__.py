"""Try a fix before it is given, and search for the setting behind an error."""
