"""Everything that knows a host framework. Nothing outside this package imports an ``mm*``."""
