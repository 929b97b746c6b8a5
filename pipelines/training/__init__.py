"""What every rank runs during `quorank train`."""
