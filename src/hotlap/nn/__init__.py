"""Layers for your own models."""

from hotlap.nn.swish import FastSwish, fastswish

__all__ = ["FastSwish", "fastswish"]
