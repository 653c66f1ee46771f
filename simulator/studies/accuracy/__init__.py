"""Predictions against measured runs: how far off they are, and fitting to one's own."""
