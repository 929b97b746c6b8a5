"""Prepared blocks, read as any step's requests."""
