"""This machine: its limits, its devices and its process-wide settings."""
