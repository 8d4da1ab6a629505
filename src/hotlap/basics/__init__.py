"""Helpers that know nothing of PyTorch or of the rest of hotlap."""
