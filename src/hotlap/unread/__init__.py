"""Gradients that nobody reads, and those that nobody needs to be dense."""
