"""Running a decode step as a flat list of PyTorch's functions, without the model's Python code."""
