"""Knobs on the optimizer."""
