"""Judge two models on the same requests."""
