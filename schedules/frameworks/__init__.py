"""Training frameworks: how each behaves, and the statement of what it can run."""
