"""Ranks, processes and locks."""
