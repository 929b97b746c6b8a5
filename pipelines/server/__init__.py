"""The HTTP server of `quorank serve`."""
