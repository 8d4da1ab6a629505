"""Hugging Face's `generate`: watching it, running it faster, and judging its texts."""
