"""The contests of `benchmarks/speed.py`, a module for each subject."""
