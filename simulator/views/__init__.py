"""Plots and text for people to read."""
