"""Metrics of models on held-out requests, and their reports."""
