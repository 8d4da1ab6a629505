"""Computing the frozen part of a model once for each sample."""
