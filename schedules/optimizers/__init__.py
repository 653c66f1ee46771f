"""Optimizers: the state that each keeps for a weight, and the ops of its update."""
