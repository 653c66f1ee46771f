"""Replays programs on a network: `fold` and `lower` prepare them, and `replay` gives a `record`."""
