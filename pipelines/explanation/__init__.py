"""Find what moves scores, by scoring altered requests."""
