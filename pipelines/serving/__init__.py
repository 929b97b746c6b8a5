"""The scorer, and exported models."""
