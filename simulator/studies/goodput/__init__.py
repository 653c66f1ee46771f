"""A whole training run under failures. docs/failures.md describes the model."""
