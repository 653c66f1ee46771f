"""Faults inside a step."""
