"""Sublayers as the ops of each pass. Tensor, context and expert parallelism live here."""
