"""Layers as the ops of each pass. Tensor, sequence, context and expert parallelism live here."""
