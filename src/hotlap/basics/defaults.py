"""Defaults that the command line and the Python functions share."""

PAIRS = 5
COMPARE_BUDGET = 120.0
TUNE_BUDGET = 300.0
TOLERANCE = 0.01
