"""Comparing variants fairly, and checking their results."""
