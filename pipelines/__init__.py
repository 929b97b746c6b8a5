"""Training, evaluation, export, ranking and the command line."""
