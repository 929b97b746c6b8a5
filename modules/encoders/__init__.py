"""Encoders of a user's history. `base` holds the interface."""
