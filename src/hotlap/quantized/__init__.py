"""Linear layers in int8, inside eager PyTorch on the CPU."""
