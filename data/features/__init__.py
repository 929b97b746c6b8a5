"""From columns to the indices and numbers that a model reads."""
