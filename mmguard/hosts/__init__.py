"""The import path under which pickled models of mmguard 0.1.0 name the safe ops."""
