"""Knobs that leave out the work on tokens that nothing reads."""
