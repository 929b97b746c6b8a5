"""Torch modules. Knows nothing of files or Lightning."""
