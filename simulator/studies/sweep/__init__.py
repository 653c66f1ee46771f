"""A grid of scenarios, simulated into a table."""
