"""The boxes and labels of a batch: what makes one invalid, and how it is dropped."""
