"""Running a model's operators late, and only for the tokens that something reads."""
