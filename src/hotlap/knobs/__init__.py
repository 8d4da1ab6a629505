"""The speed-ups, one file for each family of them."""
