"""Knobs on the process and its devices."""
