"""Runs the engine on a scenario's jobs, on one collective, or on a user's own op streams."""
