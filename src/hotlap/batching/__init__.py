"""Running a model on several samples at once, where a loader gives it one at a time."""
