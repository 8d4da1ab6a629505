"""A workload with a recipe applied: the one training step and inference step."""
