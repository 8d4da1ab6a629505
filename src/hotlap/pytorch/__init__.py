"""Helpers for PyTorch's own objects: tensors, and the calls of modules."""
