"""Reads a Megatron-LM launch as a scenario."""
