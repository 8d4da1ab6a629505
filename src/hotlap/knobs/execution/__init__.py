"""Knobs on what runs the model: a compiler, an engine or a CUDA graph."""
