"""The user's own script or loop, unmodified: attaching to it, stepping it and containing it."""
