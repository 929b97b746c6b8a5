"""Interactions, which turn a user and their candidates into scores. `base` holds the interface."""
