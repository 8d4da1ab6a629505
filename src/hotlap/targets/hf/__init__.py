"""`hf:NAME`: a Hugging Face text model with a file of texts, as a workload."""
