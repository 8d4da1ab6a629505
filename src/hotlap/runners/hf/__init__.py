"""Saving a Hugging Face model, and loading it again as something that its users' code can take."""
