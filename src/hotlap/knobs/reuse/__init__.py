"""Knobs that leave out work whose result is already known, or is never used."""
