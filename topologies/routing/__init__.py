"""Finds the links that flows cross, and how each flow divides among equal paths."""
