"""`mmguard explain`, on logs written for these tests in the forms that real ones have."""
