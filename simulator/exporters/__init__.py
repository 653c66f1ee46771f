"""Scenarios as the files that launch them."""
