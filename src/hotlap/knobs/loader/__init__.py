"""Knobs on the data loader."""
