"""Reads users' files: scenarios, graphs and pipeline schedules."""
