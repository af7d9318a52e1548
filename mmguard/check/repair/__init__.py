"""``mmguard check --fix``: repaired copies of annotation files, and the config that uses them."""
