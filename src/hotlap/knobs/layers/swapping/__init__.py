"""Replacing the activations of a model, in the model itself."""
