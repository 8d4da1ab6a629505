"""Training to the end, in one process or many."""
