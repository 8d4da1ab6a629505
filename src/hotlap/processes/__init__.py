"""Worker processes that are cheap to start, can be suspended, and never outlive the run."""
