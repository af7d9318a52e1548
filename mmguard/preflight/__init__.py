"""The rules of ``mmguard check``, and its report. They take plain values."""
