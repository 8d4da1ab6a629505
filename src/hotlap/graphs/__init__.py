"""Replaying training steps as CUDA graphs, for as long as that gives the same results."""
