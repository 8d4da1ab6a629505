"""Attributing time and memory to phases, layers and operators."""
