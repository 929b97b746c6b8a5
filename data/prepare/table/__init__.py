"""The preparation of a wide table."""
