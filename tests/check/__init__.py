"""`mmguard check`, and its part in the hook. One suite for both generations."""
