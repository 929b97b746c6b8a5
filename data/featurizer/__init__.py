"""Requests in a user's own files and ids, turned into what training saw."""
