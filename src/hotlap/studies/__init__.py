"""Saved sets of experiments: reading their TOML files, and running them step by step."""
