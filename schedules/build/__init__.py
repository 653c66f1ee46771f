"""Builds each rank's program from a pipeline schedule, the model's layers and the policies."""
