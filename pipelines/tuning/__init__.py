"""`quorank tune`: the search for settings, on Optuna and the trainer."""
