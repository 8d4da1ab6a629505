"""Running the user's own `__getitem__` with its repeated work cached, and the rest batched."""
