"""Job scripts and submission. Imports neither torch nor TorchRec."""
