"""Reads a replay's record: timelines, breakdowns, memory curves and link traffic."""
