"""How each of PyTorch's functions is deferred. One that has no rule gets whole tensors."""
