"""Knobs on how a model's layers compute."""
