"""Checks a scenario as a whole, and fills in its presets and defaults."""
