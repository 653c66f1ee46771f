"""A scenario as a launch script for Megatron-LM."""
