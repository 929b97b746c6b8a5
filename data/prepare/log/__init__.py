"""The preparation of an interaction log and its logged requests."""
