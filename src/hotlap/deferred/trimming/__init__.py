"""Calling a model on batches with their padding cut off, which suits any backend."""
