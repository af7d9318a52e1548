"""``mmguard replay``: open an incident safely, rebuild its model, and run its batch again."""
