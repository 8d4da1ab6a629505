"""Knobs for `generate`."""
