"""Reads a DeepSpeed config as a scenario."""
