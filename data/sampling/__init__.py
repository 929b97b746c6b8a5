"""Training's negatives, drawn on the device that the model is on."""
