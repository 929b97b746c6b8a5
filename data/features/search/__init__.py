"""The search for features of a wide table."""
