"""Users' files, read as Arrow."""
